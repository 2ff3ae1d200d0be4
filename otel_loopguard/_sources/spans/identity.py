"""Whom a span's work is for, from its attributes, those of the spans above it, and baggage."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..._core.decision import Action
from ..._core.loops.answers import FindTree, find_loop
from ..._core.loops.blind_spots import BlindSpot
from ..._core.loops.facts import BlindSpotSeen, CallsMade, Fact, HistoryInherited, IdentitySeen
from ..._core.loops.identity import NOBODY, Account, Identity
from ..._core.loops.reference import LoopRef
from ..._core.quota import Quota
from ..._system.latest import Latest
from ..values import Attributes, to_label
from .open_spans import OpenSpan
from .reading import IDENTITY_KEYS, read_identity


class Conversations:
    """Joins the traces of one turn, for the detectors alone. Each approval by a person may start a new trace.

    It takes no lock: each change is one operation.
    """

    def __init__(self, find: FindTree) -> None:
        self._find = find
        self._latest: Latest[tuple[str, str | None], LoopRef] = Latest()

    def history_for(self, loop: LoopRef, conversation_id: str, time_ns: int) -> HistoryInherited | None:
        """Call it for each call. For a loop's first, it gives the history of the loop before, if that is kept."""
        key = conversation_id, loop.name
        latest = self._latest.get(key)
        if loop.kind == "joined" or (latest is not None and latest.address == loop.address):
            return None
        self._latest.pop(key, None)
        self._latest[key] = loop
        paused = find_loop(self._find, latest) if latest else None
        if paused is None or paused.is_open or paused.assembler is None:
            return None
        past = paused.assembler.as_past_run(is_stopped=paused.state.verdict.action is Action.STOP)
        return HistoryInherited(loop, time_ns, past=past, recent_text=paused.recent_text.copy())


def identity_of(span: OpenSpan, more_quotas: Iterable[Quota] = ()) -> Identity:
    """The nearest value of each wins."""
    user = conversation = None
    quotas = (*span.owner.recorder.policy.quotas, *more_quotas)
    for each in span.outwards():
        if each.identity is not None:
            user, conversation = user or each.identity[0], conversation or each.identity[1]
        if each.report is not None and each.report.policy is not None:
            quotas = (*quotas, *each.report.policy.quotas)
    if span.baggage:
        from_baggage = read_identity(span.baggage)
        user, conversation = user or from_baggage[0], conversation or from_baggage[1]
    if not (user or conversation or quotas):
        return NOBODY
    has_keys = any(quota.per for quota in quotas)
    attributes = [*map(OpenSpan.read_attributes, span.outwards()), span.baggage or {}] if has_keys else []
    return Identity(user, conversation, accounts_for(quotas, attributes, user, conversation))


def accounts_for(
    quotas: Iterable[Quota], attributes: Sequence[Mapping[str, Any]], user: str | None, conversation: str | None
) -> tuple[Account, ...]:
    """Those that a call is charged to. `attributes` has the nearest first."""
    keys = ((quota, _key(quota, attributes, user, conversation)) for quota in dict.fromkeys(quotas))
    return tuple(Account(quota, key) for quota, key in keys if key is not None)


def keep_quota_keys(span: OpenSpan, attributes: Attributes) -> None:
    """A streamed call can end after the span that says whom it is for, and the host may have let that go by then."""
    names = (*IDENTITY_KEYS, *span.table.loop_quota_keys, *(quota.per for quota in span.owner.recorder.policy.quotas))
    if keys := {name: attributes[name] for name in attributes.keys() & names}:
        span.quota_keys = (span.quota_keys or {}) | keys


def identity_facts(span: OpenSpan, work: list[Fact], conversations: Conversations) -> list[Fact]:
    """What must go before the facts of a span's work."""
    calls = next((fact for fact in work if isinstance(fact, CallsMade)), None)
    identity, first = identity_of(span), calls or work[0]
    about = first.loop, first.time_ns, span.id
    facts: list[Fact] = [] if identity is NOBODY else [IdentitySeen(*about, identity=identity)]
    if calls is None:
        return facts
    if calls.model is not None or calls.usage is not None:
        facts += [BlindSpotSeen(*about, spot=spot) for spot in _missing_keys(span, identity)]
    conversation = identity.conversation_id
    if conversation and (history := conversations.history_for(calls.loop, conversation, calls.time_ns)):
        facts.append(history)
    return facts


def _missing_keys(span: OpenSpan, identity: Identity) -> Iterator[BlindSpot]:
    labels = {account.quota.label for account in identity.accounts}
    for quota in span.owner.recorder.policy.quotas:
        if quota.label not in labels:
            yield BlindSpot(
                "no_quota_key",
                f"A model call has no {quota.per}, so the quota {quota.label} does not count it. Set {quota.per} on "
                "the request's span or in baggage.",
            )


def _key(
    quota: Quota, attributes: Sequence[Mapping[str, Any]], user: str | None, conversation: str | None
) -> str | None:
    if quota.per is None:
        return ""
    for values in attributes:
        if key := to_label(values.get(quota.per)):
            return key
    # One spelling of the user, or of the conversation, stands for them all.
    is_user, is_conversation = read_identity({quota.per: "set"})
    if not (is_user or is_conversation):
        return None
    named = (read_identity(values)[0 if is_user else 1] for values in attributes)
    return (user if is_user else conversation) or next(filter(None, named), None)
