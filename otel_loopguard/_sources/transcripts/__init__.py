"""The transcripts of coding agents. The readers import no OpenTelemetry, because a hook loads them on every call."""

from dataclasses import replace

from ..._core.policy import Policy

MAX_STEPS = 2000
"""For a turn, unless a policy says otherwise. A coding agent may work alone for hours."""


def with_long_turns(policy: Policy) -> Policy:
    if not policy.budget._has_default_steps:
        return policy
    return replace(policy, budget=replace(policy.budget, max_steps=MAX_STEPS))._from(policy._source)
