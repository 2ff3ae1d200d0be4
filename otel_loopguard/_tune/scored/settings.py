"""What the tunings change in a policy file."""

from __future__ import annotations

import copy
import sys
from collections.abc import Sequence

from ..._engine.policy import Policy
from ..policy_text import Table, policy_for
from .simulation import Rule
from .tuning import Tuning

_SECTIONS = {"patience": "convergence", "divergence_patience": "convergence", "max_iterations": "budget"}


def tuned_settings(current: Table, policy: Policy, tunings: Sequence[Tuning]) -> Table:
    """`current` is the content of the file that `policy` was loaded from, and is empty for the defaults."""
    table = copy.deepcopy(current)
    rules = {name: Rule.of(policy_for(name, policy)) for name in (None, *policy.loops)}
    rules |= {tuning.name: tuning.rule for tuning in tunings}
    top = rules.pop(None)
    _set(table, top, Rule.of(policy))
    for name, rule in rules.items():
        # Set against the new top level, so that what the loops without a name learnt does not reach this one.
        override = table.get("loops", {}).get(name, {})
        _set(override, rule, top)
        if override:
            table.setdefault("loops", {})[name] = override
    return table


def _set(table: Table, rule: Rule, inherited: Rule) -> None:
    for key, value in rule._asdict().items():
        if value != getattr(inherited, key) or key in table.get(_SECTIONS[key], ()):
            table.setdefault(_SECTIONS[key], {})[key] = False if value in (None, sys.maxsize) else value
