"""What the tunings change in a policy file."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence

from ...._system.toml import merged
from ..policy_text import Table
from .tuning import AgentTuning


def tuned_settings(current: Table, tunings: Sequence[AgentTuning], names: Iterable[str | None]) -> Table:
    """`current` is the content of the policy file, and `names` are those of all the recorded loops."""
    table = copy.deepcopy(current)
    tuned = {tuning.name: tuning.settings for tuning in tunings if tuning.settings}
    if None in tuned:
        # A rule that was learnt from the agents without a name must not reach the others.
        for name in dict.fromkeys([*table.get("loops", ()), *filter(None, names)]):
            _override(table, name).setdefault("risk", copy.deepcopy(current.get("risk", {})))
    for name, settings in tuned.items():
        own = table if name is None else _override(table, name)
        own["risk"] = {}
        own.update(merged(own, settings))
    return table


def _override(table: Table, name: str) -> Table:
    override: Table = table.setdefault("loops", {}).setdefault(name, {})
    return override
