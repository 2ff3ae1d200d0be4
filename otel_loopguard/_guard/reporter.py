"""Tells a guard of one loop's calls first-hand, with no span. Hooks, wrapped clients and `observe` all use it."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from time import time_ns

from .._core.decision import Decision, Finding
from .._core.fingerprints import CallPrint, fingerprint_call, fingerprint_message, fingerprint_thought
from .._core.loops import answers
from .._core.loops.answers import Question
from .._core.loops.claim_places import stand_in_conversation
from .._core.loops.facts import BlindSpotSeen, CallsMade, Ending, Fact, IdentitySeen, LoopClosed, ModelReply, Request
from .._core.loops.identity import NOBODY, Identity
from .._core.loops.open_step import MAX_CALLS_IN_A_STEP
from .._core.loops.reference import LoopRef
from .._core.policy import Policy
from .._core.steps import ToolCall, Usage
from .._sources.messages.parsing import RequestedCall
from .._sources.pricing import price_call
from .._sources.spans.claim_notes import note_claims
from .._sources.spans.first_hand import FirstHandCall
from .._sources.spans.identity import accounts_for, identity_of
from .._sources.spans.membership import place_inside
from .._sources.spans.open_spans import process_spans
from .._sources.spans.questions import current_span
from .._sources.spans.reading import read_identity
from .._sources.values import to_text
from .call_checks import CallCheck, CheckedBy, check_call
from .core import GuardCore


@dataclass(slots=True)
class Reply:
    """What a model said, and what that took."""

    text: str = ""
    calls: Sequence[RequestedCall] = ()
    usage: Usage | None = None
    model: str | None = None
    provider: str | None = None
    hit_token_cap: bool = False
    prompt: str | None = None
    """The request's last message, if it is a user's. It shows where a turn begins."""
    position: int = 0
    """How many messages the request had."""
    follows: str = ""
    """The id of the reply that the request went on from, if the provider keeps the messages up to that."""
    read_request: Callable[[], object] = lambda: None
    """Gives all that the model was sent. It is called only to estimate usage that a limit needs."""

    def read_text(self) -> tuple[str | None, str | None]:
        written = self.text + "".join(f"{call.name}{call.arguments}" for call in self.calls)
        return to_text(self.read_request()), written or None


class Caller:
    """Where a report comes from: the loop of the current span, if there is one, and whom the work is for.

    Args:
        attributes: As on a span, such as `user.id`. They overrule those of the spans.
    """

    def __init__(
        self, core: GuardCore, attributes: Mapping[str, object] | None = None, *, ignores_spans: bool = False
    ) -> None:
        self.core, self.span = core, None if ignores_spans else current_span(process_spans)
        self.loop: LoopRef | None = None
        self.policy, self.identity = core.policy, NOBODY
        if self.span is not None:
            self.loop = place_inside(self.span, "call").loop
            self.identity = identity_of(self.span, core.policy.quotas)
            self.policy = self.loop.policy if self.span.owner.recorder is core else core.policy
        if attributes or core.policy.quotas:
            user, conversation = read_identity(dict(attributes or {}))
            user, conversation = user or self.identity.user_id, conversation or self.identity.conversation_id
            accounts = accounts_for(core.policy.quotas, [attributes or {}], user, conversation)
            by_quota = {account.quota: account for account in (*self.identity.accounts, *accounts)}
            self.identity = Identity(user, conversation, tuple(by_quota.values()))

    def joined_loop(
        self, loop_id: str | None = None, title: str | None = None, policy: Policy | None = None
    ) -> LoopRef:
        """A loop that needs no span, inside the caller's. Without an id it is a new one."""
        loop_id, policy = loop_id or secrets.token_hex(12), policy or self.policy
        outer = self.loop
        if outer is not None and (around := next((each for each in outer.outwards() if each.key == loop_id), None)):
            return around
        return LoopRef(
            "joined", loop_id, outer.trace_id if outer else 0, policy, time_ns(), None, title or loop_id, outer
        )

    def conversation(self) -> str | None:
        """For limited calls."""
        if self.identity.conversation_id or self.loop is None:
            return self.identity.conversation_id
        return stand_in_conversation(self.core.store.get, self.loop)

    def begin_call(self) -> FirstHandCall:
        """From now until its `end`, instrumentors' spans of a model call here are passed over."""
        call = FirstHandCall()
        if self.span is not None and self.loop is not None:
            call.place_in(self.span.trace, self.loop)
        return call


class Reporter:
    """Of one loop: that of `caller.loop`, or one from `caller.joined_loop`. It keeps nothing, so make one as needed.

    A report with a `key` counts once, however often it is made, and by whichever process.
    """

    def __init__(
        self, core: GuardCore, loop: LoopRef, identity: Identity = NOBODY, conversation: str | None = None
    ) -> None:
        self.core, self.loop, self.identity, self._conversation = core, loop, identity, conversation

    def add_reply(self, reply: Reply, call: FirstHandCall | None = None, *, is_step: bool = True) -> None:
        """`call` is from `begin_call`, and ends here. Of a reply that is no step, the usage counts."""
        now_ns = time_ns()
        if call is not None:
            call.end(reply.usage, tuple(each.name for each in reply.calls))
        self.record(self.reply_facts(reply, call.started_ns if call else now_ns, now_ns, 0, is_step=is_step))

    def decision(self, *, asks_for_news: bool = True) -> Decision:
        question = self._question()
        decision = self.core.decision(question) if asks_for_news else self.core.known_decision(question)
        if self.loop.outer is None or decision.should_stop:
            return decision
        # A question by a joined loop's id passes over the loops around it that have ended, as a stopped one has.
        from_inside = answers.decision(self.core.store.get, question._replace(key=0))
        return from_inside if from_inside.should_stop else decision

    def check_call(self, tool: str, arguments: object, schema: object, checked_by: CheckedBy) -> CallCheck:
        question = self._question()._replace(identity=self.identity._replace(conversation_id=self._conversation))
        return check_call(self.core, question, tool, arguments, read_schema=lambda: schema, checked_by=checked_by)

    def stop(self, finding: Finding) -> None:
        self.core.stop_loop(self.loop, finding, time_ns())

    def close(self, ending: Ending = "completed", *, may_resume: bool = False) -> None:
        """Only for a joined loop. A span's loop ends with its span."""
        self.core.record([LoopClosed(self.loop, time_ns(), ending=ending, may_resume=may_resume)])

    def reply_facts(
        self, reply: Reply, started_ns: int, ended_ns: int, key: int, *, is_step: bool = True
    ) -> list[Fact]:
        loop, has_journal = self.loop, self.core.has_journal
        usage, spots = price_call(loop, reply.model, reply.usage, provider=reply.provider, read_text=reply.read_text)
        facts = [BlindSpotSeen(loop, ended_ns, spot=spot) for spot in spots]
        thought = fingerprint_thought(
            reply.text or (None if reply.calls else ""),
            loop.policy,
            calls_tools=bool(reply.calls),
            hit_token_cap=reply.hit_token_cap,
            for_journal=has_journal,
        )
        request = Request(reply.position, fingerprint_message(reply.prompt), follows=reply.follows)
        requested = min(len(reply.calls), MAX_CALLS_IN_A_STEP)
        model = (
            ModelReply(thought, usage, started_ns, ended_ns, requested, bool(requested), request) if is_step else None
        )
        return [CallsMade(loop, ended_ns, None, model, (), usage, is_for_journal=has_journal, report_key=key), *facts]

    def results_fact(self, calls: Sequence[CallPrint], now_ns: int, key: int) -> Fact:
        return CallsMade(self.loop, now_ns, tools=tuple(calls), is_for_journal=self.core.has_journal, report_key=key)

    def fingerprint(self, call: ToolCall) -> CallPrint:
        return fingerprint_call(call, self.loop.policy, for_journal=self.core.has_journal)

    def record(self, facts: list[Fact], calls: Sequence[ToolCall] = ()) -> None:
        if self.identity is not NOBODY:
            facts = [IdentitySeen(self.loop, facts[0].time_ns, identity=self.identity), *facts]
        self.core.record(facts)
        if self.loop.policy.tools:
            for fact in (each for each in facts if isinstance(each, CallsMade)):
                own, calls = calls[: len(fact.tools)], calls[len(fact.tools) :]
                note_claims(self.core, [fact], self._conversation, own)

    def _question(self) -> Question:
        return Question(self.loop.key, time_ns(), self.loop, True, self.identity.accounts, identity=self.identity)
