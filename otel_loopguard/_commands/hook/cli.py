"""`loopguard install` and `uninstall`, which change only our own entries in an agent's settings."""

import json
import os
import re
import shlex
import site
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ..._system.files import replace_file
from ...integrations._coding_agents.agents import AGENTS, CODEX, GEMINI, Agent
from ..output import fail, note, say

commands = typer.Typer()

AgentArgument = Annotated[str, typer.Argument(metavar="AGENT", help="claude-code, codex or gemini.")]
ProjectOption = Annotated[bool, typer.Option("--project", help="The settings in this folder, and not the user's.")]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Print the new settings, and change nothing.")]

_TIMEOUT_SECONDS = 30
_OUR_COMMAND = re.compile(r"""loopguard(?:\.exe)?['"]? hook [\w-]+$""")
_MOVED_FOLDERS = {"claude-code": "$CLAUDE_CONFIG_DIR", "codex": "$CODEX_HOME", "gemini": "$GEMINI_CLI_HOME/.gemini"}


@commands.command()
def install(name: AgentArgument, project: ProjectOption = False, dry_run: DryRunOption = False) -> None:
    """Have a coding agent's loops stopped, by adding a hook to its settings."""
    agent = _agent(name)
    timeout = _TIMEOUT_SECONDS * (1000 if agent is GEMINI else 1)
    entry = {"type": "command", "command": _command(agent), "timeout": timeout}
    path = settings_file(agent, project)
    is_changed = _set_hook(path, dict.fromkeys(agent.events, entry), dry_run)
    if not dry_run:
        say(f"Added the hook to {path}." if is_changed else f"The hook is already in {path}.")
        say("Start Codex, and approve the hook with /hooks." if agent is CODEX else f"Restart {agent.name} to load it.")
        if project:
            say("It runs once the agent trusts this folder. It names your own Python, so it will not work for others.")
        say("`loopguard dashboard` shows the loops, and `loopguard doctor` any fault of the hook.")


@commands.command()
def uninstall(name: AgentArgument, project: ProjectOption = False, dry_run: DryRunOption = False) -> None:
    """Take the hook out of a coding agent's settings."""
    path = settings_file(_agent(name), project)
    is_changed = _set_hook(path, {}, dry_run)
    if not dry_run:
        say(f"Removed the hook from {path}." if is_changed else f"The hook is not in {path}.")


@commands.command()
def hook(name: AgentArgument) -> None:
    """What a coding agent runs at each event, once it is installed."""
    from .run import run_hook

    run_hook(name)


def _agent(name: str) -> Agent:
    return AGENTS.get(name.lower()) or fail(f"There is no hook for {name}. The agents are {', '.join(AGENTS)}.")


def _command(agent: Agent) -> str:
    """With -I, no module of the agent's project can replace one of ours. But it hides what pip's --user installs."""
    is_users = site.ENABLE_USER_SITE and Path(__file__).is_relative_to(site.getusersitepackages())
    program = [str(Path(sys.argv[0]).absolute())] if is_users else [sys.executable, "-I", "-m", "otel_loopguard"]
    return shlex.join([Path(program[0]).as_posix(), *program[1:], "hook", agent.name])


def settings_file(agent: Agent, is_projects: bool) -> Path:
    variable, _, folder = _MOVED_FOLDERS[agent.name][1:].partition("/")
    if not is_projects and (moved := os.environ.get(variable)):
        return Path(moved, folder, Path(agent.settings).name)
    return (Path.cwd() if is_projects else Path.home()) / agent.settings


def has_hook(path: Path) -> bool:
    try:
        settings = json.loads(path.read_bytes())
        return bool(_with_entries(settings, {}) != settings)
    except (OSError, ValueError, AttributeError, TypeError):
        return False


def _set_hook(path: Path, entries: dict[str, Any], is_dry_run: bool) -> bool:
    """Leave these entries, by event, as our only ones. Returns whether that is a change."""
    try:
        settings = json.loads((path.read_bytes().strip() if path.exists() else b"") or "{}")
        changed = _with_entries(settings, entries)
        text = json.dumps(changed, indent=2, ensure_ascii=False) + "\n"
        if is_dry_run:
            note(f"{path} would hold:" if changed != settings else f"{path} would stay as it is:")
            sys.stdout.write(text)
        elif changed != settings:
            path.resolve().parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, text, mode=0o600)
    except OSError as error:
        fail(f"{path} is unchanged: {error.strerror}.")
    except ValueError as error:
        fail(f"{path} is unchanged, because it is not plain JSON ({error}). Mend it, or take out its comments.")
    except (AttributeError, TypeError):
        fail(f'{path} is unchanged, because it is not like {{"hooks": {{"EVENT": [{{"hooks": [...]}}]}}}}. Mend it.')
    return bool(changed != settings)


def _with_entries(settings: Any, entries: dict[str, Any]) -> Any:
    before = settings.get("hooks", {})
    hooks = dict(before.items())
    for event in [*entries, *(each for each in before if isinstance(before[each], list) and each not in entries)]:
        groups, ours = before.get(event, []), [entries[event]] if event in entries else []
        if not isinstance(groups, list):
            raise TypeError
        if [each for group in groups for each in _handlers(group) if _is_ours(each)] == ours:
            continue
        kept = []
        for group in groups:
            others = [each for each in _handlers(group) if not _is_ours(each)]
            kept += [group] if others == _handlers(group) else [group | {"hooks": others}] if others else []
        hooks[event] = [*kept, {"hooks": ours}] if ours else kept
        if not hooks[event]:
            del hooks[event]
    if hooks == before:
        return settings
    return settings | {"hooks": hooks} if hooks else {key: settings[key] for key in settings if key != "hooks"}


def _handlers(group: Any) -> list[Any]:
    """Gemini CLI once kept lists of names among the events."""
    return [] if isinstance(group, str) else list(group.get("hooks", []))


def _is_ours(handler: Any) -> bool:
    return _OUR_COMMAND.search(handler.get("command", "")) is not None
