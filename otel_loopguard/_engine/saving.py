"""The state of a detection as plain values, and back."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from dataclasses import asdict, fields
from typing import Any

from .decision import Finding, Reason
from .features import Meter
from .novelty.calls import Since
from .novelty.comparable import Comparable
from .steps import Asked, Learnt, Novelty, Outcome, Round, Step, ToolCall, Traits

_SETTINGS = ("history", "length", "wait_seconds", "keeps_all")
_CALLS = ("past", "open_calls")
_REASONS = {str(reason): reason for reason in Reason}


def finding_to_dict(finding: Finding) -> dict[str, Any]:
    return {**_shallow(finding), "reason": str(finding.reason), "evidence": dict(finding.evidence)}


def finding_from_dict(saved: Mapping[str, Any]) -> Finding:
    return Finding(**{**saved, "reason": _REASONS.get(saved["reason"], saved["reason"])})


def meter_to_dict(meter: Meter) -> dict[str, Any]:
    return {
        **{name: copy(value) for name, value in _shallow(meter).items() if name not in _SETTINGS},
        **{name: list(map(_comparable_to_dict, getattr(meter, name))) for name in _CALLS},
        "since": asdict(meter.since),
        "steps": [{**_shallow(step), "calls": list(map(_shallow, step.calls))} for step in meter.history.steps],
        "rounds": list(map(asdict, meter.history.rounds)),
    }


def restore_meter(meter: Meter, saved: Mapping[str, Any]) -> None:
    for name in saved.keys() - {"steps", "rounds"}:
        setattr(meter, name, copy(saved[name]))
    for name in _CALLS:
        setattr(meter, name, list(map(_comparable, saved[name])))
    meter.since = Since(**saved["since"])
    meter.history.steps = [Step(**{**step, "calls": tuple(map(_call, step["calls"]))}) for step in saved["steps"]]
    meter.history.rounds = [Round(**each) for each in saved["rounds"]]


def _comparable_to_dict(call: Comparable) -> dict[str, Any]:
    return {**_shallow(call), "text": call.text if isinstance(call.text, str) else [call.text.hex()]}


def _comparable(saved: Mapping[str, Any]) -> Comparable:
    text = saved["text"]
    return Comparable(**{**_with_codes(saved), "text": text if isinstance(text, str) else bytes.fromhex(*text)})


def _call(saved: Mapping[str, Any]) -> ToolCall:
    return ToolCall(**{**_with_codes(saved), "_traits": Traits(*saved["_traits"])})


def _with_codes(call: Mapping[str, Any]) -> dict[str, Any]:
    row = call["novelty"]
    novelty = row and Novelty(Asked(row[0]), Learnt(row[1]), *row[2:])
    return {**call, "outcome": Outcome(call["outcome"]), "novelty": novelty}


def _shallow(record: Any) -> dict[str, Any]:
    return {each.name: getattr(record, each.name) for each in fields(record)}
