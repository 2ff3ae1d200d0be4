"""The hook's policy: the project's file over the user's, and that over the defaults."""

import os
from pathlib import Path
from typing import Any

from ..._core.budget import Budget
from ..._core.checks import InputError
from ..._core.policy import Policy
from ..._sources.transcripts import MAX_STEPS
from .files import log, user_policy

# A project may be a stranger's, so its file has only settings that cannot send or keep anything.
_PROJECT_KEYS = (
    *("version", "mode", "preset", "budget", "detectors", "convergence", "risk", "tools", "prices", "quotas", "loops"),
    *("long_wait_seconds", "refuse_warned_calls", "max_refusals", "unenforced_share"),
)
_VARIABLES = ("LOOPGUARD_POLICY", "LOOPGUARD_MODE", "LOOPGUARD_WEBHOOK_URL")


def hook_policy(folder: Path) -> Policy:
    """A wrong file is logged and left out, so that the agent is still guarded."""
    policy, own = Policy(budget=Budget(max_steps=MAX_STEPS)), user_policy()
    policy._from(("file", str(own)))
    project = next(filter(os.path.isfile, (each / "loopguard.toml" for each in (folder, *folder.parents))), None)
    paths = [own] if own.exists() or os.environ.get("LOOPGUARD_POLICY") else []
    paths += [project] if project and project != own else []
    if not paths and not any(map(os.environ.get, _VARIABLES)):
        return policy
    from ..._guard.policy_file import policy_of, resolve_policy
    from ..._system.toml import merged, read_toml

    table: dict[str, Any] = {"budget": {"max_steps": MAX_STEPS}}
    for path in paths:
        try:
            both = merged(table, read_toml(path) if path == own else _allowed(read_toml(path), path))
            policy, table = policy_of(both)._from(("file", str(path))), both
        except InputError as error:
            log(f"{path} is not used: {error}")
    try:
        return resolve_policy(policy, is_from_environment=True)
    except InputError as error:
        log(str(error))
        return policy


def _allowed(table: dict[str, Any], path: Path) -> dict[str, Any]:
    for key in table.keys() - _PROJECT_KEYS:
        log(f"{path}: {key} is not used, because a project's policy cannot have it. See {user_policy()}.")
        del table[key]
    for override in loops.values() if isinstance(loops := table.get("loops"), dict) else ():
        if isinstance(override, dict):
            _allowed(override, path)
    return table
