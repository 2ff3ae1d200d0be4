"""Charges a call to its quotas once a span around it has said whose it was, in whichever order the spans come."""

from collections.abc import Iterable
from typing import NamedTuple

from ..._core.loops.adoption import ChargesDeferred
from ..._core.loops.arrivals import Uncharged
from ..._core.loops.events import UsageAdded
from ..._core.loops.identity import Identity
from ..._core.loops.quotas import charge_quotas
from ..._core.quota import Use
from ..._core.steps import Usage
from ..._guard.core import GuardCore
from ..._sources.recordings.ordering import RecordedTrace
from ..._sources.spans.identity import accounts_for
from ..._sources.spans.reading import IDENTITY_KEYS, read_identity
from ..._sources.values import Attributes, to_label
from .late_loops import LateLoops

_MAX_SPANS_KEPT = 64
_MAX_UNCHARGED = 256


class SeenSpan(NamedTuple):
    parent_id: int
    whose: Attributes


class LateCharges:
    """Of one export of a trace. `seen` has the spans of earlier ones, by id. The root's is 0."""

    def __init__(self, guard: GuardCore, trace: RecordedTrace, seen: dict[int, SeenSpan]) -> None:
        self._guard, self._trace, self._seen = guard, trace, dict(seen)
        self._quotas = [quota for quota in guard.policy.quotas if quota.per]
        keys = IDENTITY_KEYS.union(quota.per or "" for quota in self._quotas)
        # Only a quota is worth the memory for any span but the root.
        for node in trace.nodes.values() if self._quotas else trace.roots[:1]:
            span = node.span
            whose = {key: to_label(span.values[key]) for key in keys.intersection(span.values)}
            if whose or self._quotas:
                self._seen[span.span_id if span.parent_id else 0] = SeenSpan(span.parent_id, whose)

    def worth_keeping(self) -> dict[int, SeenSpan]:
        ranked = sorted(self._seen.items(), key=lambda pair: (not pair[0], bool(pair[1].whose)))
        return dict(ranked[-_MAX_SPANS_KEPT:])

    def look_up(self, span_id: int) -> SeenSpan:
        """What this span, those above it and the root say, and the nearest of them that has not come."""
        whose: Attributes = {}
        passed = {0}  # spans can form a ring
        while span_id not in passed and (span := self._seen.get(span_id)):
            passed.add(span_id)
            span_id, whose = span.parent_id, {**span.whose, **whose}
        return SeenSpan(span_id, {**self._seen[0].whose, **whose} if 0 in self._seen else whose)

    def settle(self, time_ns: int, added: Iterable[UsageAdded] = ()) -> None:
        """Charge all that can be, of this usage and of the earlier. The rest waits for the next span above it."""
        if not self._quotas or (tree := self._guard.store.get(self._trace.id)) is None:
            return
        before = tree.arrivals.uncharged if tree.arrivals else {}
        after: dict[tuple[int, str], Uncharged] = {}
        for (span_id, label), (loop, use) in [*before.items(), *self._uncharged_in(added)]:
            missing_id, whose = self.look_up(span_id)
            if not self._charge(Uncharged(loop, use), label, whose, time_ns) and missing_id:
                earlier = after[missing_id, label].use if (missing_id, label) in after else Use()
                after[missing_id, label] = Uncharged(loop, earlier.plus(use))
        after = dict(list(after.items())[-_MAX_UNCHARGED:])
        if changes := {key: after.get(key) for key in (*before, *after) if before.get(key) != after.get(key)}:
            self._guard.record([ChargesDeferred(tree.root.ref, time_ns, changes=changes)])

    def _uncharged_in(self, added: Iterable[UsageAdded]) -> Iterable[tuple[tuple[int, str], Uncharged]]:
        for each in added:
            node = self._trace.nodes.get(each.span_id or 0)
            labels = {quota.label for quota in self._quotas} - {account.quota.label for account in each.accounts}
            if node is not None and (each.steps or each.usage):
                yield from (((node.span.parent_id, label), Uncharged(each.loop, each.use)) for label in labels)

    def _charge(self, uncharged: Uncharged, label: str, whose: Attributes, time_ns: int) -> bool:
        guard, (loop, use), person = self._guard, uncharged, read_identity(whose)
        identity = Identity(*person, accounts_for(guard.policy.quotas, [whose], *person))
        accounts = tuple(account for account in identity.accounts if account.quota.label == label)
        if accounts and guard.quotas is not None:
            loop = LateLoops(guard, self._trace.id).identify(loop, identity, time_ns)
            usage = Usage(use.tokens, cost_usd=use.cost_usd)
            charge_quotas(guard.quotas, guard, UsageAdded(loop, time_ns, None, usage, use.steps, 0, accounts))
        return bool(accounts)
