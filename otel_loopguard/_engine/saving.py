"""The state of a detection as plain values, and back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any

from .decision import Finding, Reason
from .features import Meter
from .novelty.calls import Since
from .novelty.comparable import Comparable
from .steps import Asked, Content, Learnt, Novelty, Outcome, Round, Step, ToolCall

_COUNTS = ("step_index", "stale_steps_before", "open_new_lines", "thought_length")
_RECENT_TERMS = ("lines", "requests", "thoughts")
_OPEN_TERMS = ("open_lines", "open_request", "open_thought")
_CALLS = ("past", "open_calls")
_REASONS = {str(reason): reason for reason in Reason}


def finding_to_dict(finding: Finding) -> dict[str, Any]:
    return {**_shallow(finding), "reason": str(finding.reason), "evidence": dict(finding.evidence)}


def finding_from_dict(saved: Mapping[str, Any]) -> Finding:
    return Finding(**{**saved, "reason": _REASONS.get(saved["reason"], saved["reason"])})


def meter_to_dict(meter: Meter) -> dict[str, Any]:
    recent = {name: getattr(meter, name) for name in _RECENT_TERMS}
    return {
        **{name: getattr(meter, name) for name in _COUNTS},
        **{name: [sorted(terms.older), sorted(terms.newer)] for name, terms in recent.items()},
        **{name: sorted(getattr(meter, name)) for name in _OPEN_TERMS},
        "since": asdict(meter.since),
        "steps": [{**_shallow(step), "calls": list(map(_call_to_dict, step.calls))} for step in meter.history.steps],
        "rounds": list(map(asdict, meter.history.rounds)),
        **{name: [[_call_to_dict(each.call), each.step_index] for each in getattr(meter, name)] for name in _CALLS},
    }


def restore_meter(meter: Meter, saved: Mapping[str, Any]) -> None:
    for name in _COUNTS:
        setattr(meter, name, saved[name])
    for name in _RECENT_TERMS:
        terms = getattr(meter, name)
        terms.older, terms.newer = map(set, saved[name])
    for name in _OPEN_TERMS:
        setattr(meter, name, set(saved[name]))
    meter.since = Since(**saved["since"])
    meter.history.steps = [Step(**{**step, "calls": tuple(map(_call, step["calls"]))}) for step in saved["steps"]]
    meter.history.rounds = [Round(**each) for each in saved["rounds"]]
    for name in _CALLS:
        calls = [(_call(call), step_index) for call, step_index in saved[name]]
        setattr(meter, name, [Comparable(call, call._content, index) for call, index in calls if call._content])


def _call_to_dict(call: ToolCall) -> dict[str, Any]:
    parts = {"novelty": call.novelty and _shallow(call.novelty), "_content": call._content and call._content._asdict()}
    return {**_shallow(call), **parts, "_fault": None}


def _call(saved: Mapping[str, Any]) -> ToolCall:
    call = ToolCall(**{**saved, "outcome": Outcome(saved["outcome"])})
    if novelty := saved["novelty"]:
        call.novelty = Novelty(**{**novelty, "asked": Asked(novelty["asked"]), "learnt": Learnt(novelty["learnt"])})
    if content := saved["_content"]:
        call._content = Content(**content)
    return call


def _shallow(record: Any) -> dict[str, Any]:
    return {each.name: getattr(record, each.name) for each in fields(record)}
