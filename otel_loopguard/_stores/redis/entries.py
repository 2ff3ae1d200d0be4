"""What a log holds. This is a stored format: a change that older code would misread needs a new version."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable
from dataclasses import fields, replace
from hashlib import blake2b
from typing import Any, Literal, NamedTuple, get_args
from urllib.parse import quote

from ..._engine.budget import Budget
from ..._engine.convergence import Convergence
from ..._engine.decision import Action, Finding
from ..._engine.policy import Policy
from ..._engine.quota import Quota
from ..._engine.state import Verdict
from ..._loops.identity import Account
from ..._loops.reference import Key, LoopRef

FORMAT_VERSION = 1

ROOT = ""
"""The id, in a log, of the loop that its key stands for. Named and agent loops go by the id of their span."""
LINK = "id:"
"""Before a `loopguard.id`, it marks the place in a trace of a loop that has a log of its own."""

Command = Literal["brake", "reset", "stop", "restart", "resume"]
"""The first two are for a whole log. "stop" and "restart" do the same to one loop and those inside it."""
COMMANDS = get_args(Command)
STOPS = ("brake", "stop")
Kind = Literal[
    Command, "root", "open", "iteration", "usage", "refusal", "end", "verdict", "quota", "claim", "restore", "answer"
]
"""A reader skips a kind that it does not know. An "answer" is a decision that `loopguard serve` made for itself."""

RemoteParent = tuple[str, int]
"""The id of a span in another process, and when the work under it began."""

# A setting at its version 1 default is not stored. These never change, whatever the defaults of `Policy` become.
_V1_SETTINGS: dict[str, Any] = {
    "mode": "enforce",
    "max_iterations": 50,
    "max_steps": 500,
    "max_tokens": None,
    "max_cost_usd": None,
    "max_seconds": None,
    "target": None,
    "patience": 5,
    "warn_after": 3,
    "divergence_patience": 2,
    "divergence_ratio": 1.3,
    "trend_patience": 2.0,
    "flat_gain": 0.95,
    "recovery_steps": 3,
    "min_improvement": 0.0,
    "significance": 0.05,
    "fast_reduction": 0.1,
    "oscillation_scatter": 0.1,
    "gain_smoothing": 0.5,
    "unenforced_share": 0,
}
_ENDLESS_PATIENCE = 10**15
"""Version 1 has no None for it."""

to_json = json.JSONEncoder(separators=(",", ":"), default=str).encode


class Entry(NamedTuple):
    """Stored as a JSON list, so fields may be added at the end only."""

    kind: Kind
    id: str
    """16 hex digits, the same for the same fact, whoever writes it and however often."""
    time_ns: int
    writer: str
    loop: str = ROOT
    data: Any = None
    root_ns: int | None = None
    """When the trace's root span began, if the writer has that span. It tells apart two traces with one id."""
    remote_parent: RemoteParent | None = None
    epoch: int | None = None
    """The last reset that the writer knew of. None before it has read the log."""
    is_restored: bool = False
    """Written again, after the server lost it."""
    is_passed_on: bool = False
    """Usage of an inner loop that has a log of its own."""
    started_ns: int | None = None
    """When the loop began, if its "open" entry has been put at a later time."""

    @classmethod
    def from_row(cls, row: list[Any]) -> Entry:
        return cls(*row[: len(cls._fields)])

    def encode(self) -> str:
        row = list(self)
        while row[-1] is None or row[-1] is False:
            row.pop()
        return to_json(row)


class Opening(NamedTuple):
    """The data of an "open" entry."""

    kind: str
    name: str | None
    settings: str
    target: float | None
    rank: int
    """The opening with the highest rank sets the loop's name, settings and target."""
    outer: str | None
    shares_budget: bool


def entry_id(*parts: object) -> str:
    return blake2b(repr(parts).encode(), digest_size=8).hexdigest()


def id_in_log(loop: LoopRef) -> str:
    return ROOT if loop.kind in ("trace", "joined") else loop.id


def log_name(key: Key) -> str:
    return f"trace:{key:032x}" if isinstance(key, int) else f"id:{quote(key, safe='')}"


def encode_remote_parent(loop: LoopRef) -> RemoteParent | None:
    parent = loop.outermost.remote_parent
    return parent and (f"{parent[0]:016x}", parent[1])


def encode_verdict(verdict: Verdict, iteration: int) -> list[Any]:
    return [verdict.action.value, verdict.finding and verdict.finding._to_row(), verdict.is_stopped, iteration]


def decode_verdict(data: list[Any]) -> tuple[Verdict, int]:
    action, finding, is_stopped, iteration = data
    return Verdict(Action(action), finding and Finding._from_row(finding), is_stopped), iteration


def encode_settings(policy: Policy) -> str:
    """The part of a policy that judges a shared loop. It travels with the loop, so that all processes agree."""
    return _encode_settings(str(policy.mode), policy.budget, policy.convergence, policy.unenforced_share)


@functools.lru_cache(maxsize=256)
def _encode_settings(mode: str, budget: Budget, convergence: Convergence, unenforced_share: float) -> str:
    settings = {each.name: getattr(part, each.name) for part in (budget, convergence) for each in fields(part)}
    settings["patience"] = settings["patience"] or _ENDLESS_PATIENCE
    stored = {"mode": mode, **settings, "unenforced_share": unenforced_share}.items()
    return to_json({name: value for name, value in stored if (name, value) not in _V1_SETTINGS.items()})


@functools.lru_cache(maxsize=256)
def decode_settings(text: str) -> Policy:
    settings = {**_V1_SETTINGS, **json.loads(text)}
    if settings["patience"] == _ENDLESS_PATIENCE:
        settings["patience"] = None

    def part(kind: type[Budget | Convergence]) -> Any:
        return kind(**{each.name: settings[each.name] for each in fields(kind) if each.name in settings})

    # Detectors and refusals are judged by the process that sees them.
    shared = {"mode": settings["mode"], "unenforced_share": settings["unenforced_share"]}
    return Policy(**shared, budget=part(Budget), convergence=part(Convergence), detectors=(), max_refusals=None)


def with_settings_of(shared: Policy, own: Policy) -> Policy:
    names = "mode", "budget", "convergence", "unenforced_share"
    differing = {name: getattr(shared, name) for name in names if getattr(shared, name) != getattr(own, name)}
    return replace(own, **differing) if differing else own


def encode_quota_stop(verdict: Verdict, accounts: Iterable[Account]) -> list[Any]:
    return [encode_verdict(verdict, 0), [encode_account(account) for account in accounts]]


def encode_account(account: Account) -> list[Any]:
    return [{each.name: getattr(account.quota, each.name) for each in fields(Quota) if each.init}, account.key]


def decode_account(data: list[Any]) -> Account:
    settings, key = data
    return Account(Quota(**{each.name: settings[each.name] for each in fields(Quota) if each.name in settings}), key)
