"""What a guard does, given its parts. Commands that choose their own store and outputs use it directly."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal, TypeVar

from msgspec.structs import replace

from .._core.budget import Grant
from .._core.checks import InputError
from .._core.decision import Action, Decision, Finding, Reason
from .._core.loops import answers, sharing
from .._core.loops.answers import Question
from .._core.loops.claim_places import conversation_loop, conversations_in
from .._core.loops.events import BlindSpotFound, Decided, Event, LoopEnded, OpinionWanted, Publish
from .._core.loops.facts import MANUAL_STOP, Fact, OuterStopSeen, ResetRequested, ResumeRequested, StopRequested
from .._core.loops.identity import Account
from .._core.loops.loop import Loop
from .._core.loops.quotas import QuotaLedger, by_balance, quota_stop, unrecorded_stop, used_up
from .._core.loops.reference import Key, LoopRef
from .._core.loops.store import Store
from .._core.loops.tree import for_outer_trees
from .._core.policy import Policy
from .._core.quota import Quota
from .._sources import catalogue
from .judge.asker import Asker, Asking, is_judge_at_work

Verb = Literal["stop", "reset", "resume"]

_MAX_LOOPS_READ = 16
_Verdict = TypeVar("_Verdict", bound=Decided | LoopEnded)


class CommandError(InputError):
    """An operator's command was not carried out, or not confirmed."""


class GuardCore:
    """A `Recorder` that also answers questions and takes commands. Only a quota's stop is recorded by asking."""

    def __init__(
        self,
        policy: Policy,
        store: Store,
        publish: Publish,
        quotas: QuotaLedger | None = None,
        *,
        asking: Asking = "in_background",
    ) -> None:
        self.policy, self.store, self.publish = policy, store, publish
        self.quotas = quotas
        """This class reads and grants. Its maker gives `charge_quotas` the events, which charges usage."""
        self.has_journal = False
        self._asker = Asker(asking)
        self._earlier_quotas: set[Quota] = set()

    def set_policy(self, policy: Policy) -> None:
        self._earlier_quotas.update(self.policy.quotas)
        self.policy = policy

    def record(self, facts: Sequence[Fact], applied: Publish | None = None) -> None:
        """`applied` gets the events at once, even if a shared store publishes them later."""
        if is_judge_at_work.get():
            return
        if facts[-1].loop.policy.judge is not None and not self.store.is_shared:
            applied = partial(self._ask_at_once, applied)
        self._update(facts, self.publish, applied)

    def ask_judge(self, wanted: OpinionWanted) -> None:
        """With a shared store, its maker adds this as a listener: until a change is saved, its questions may differ."""
        self._asker.take(self, [wanted])

    def find_loop(self, loop: LoopRef) -> Loop | None:
        return answers.find_loop(self.store.get, loop)

    def should_stop(self, question: Question) -> bool:
        self._asker.wait(question := self._prepared(question))
        return answers.should_stop(self.store.get, self._with_quotas(question))

    def decision(self, question: Question) -> Decision:
        return self.known_decision(self._prepared(question))

    def known_decision(self, question: Question, *, waits_for_a_judge: bool = True) -> Decision:
        """Without asking a shared store for news."""
        catalogue.finish_waiting_work()
        if waits_for_a_judge:
            self._asker.wait(question)
        return answers.decision(self.store.get, self._with_quotas(question))

    def with_judges_words(self, event: _Verdict) -> _Verdict:
        """Adds the judge's explanation. That may quote content, so the event must then stay in this process."""
        loop = self.find_loop(event.loop) if event.decision.reason == Reason.JUDGED_STUCK else None
        return replace(event, decision=loop.with_judges_words(event.decision)) if loop else event

    def command(self, verb: Verb, question: Question, grant: Grant | None = None) -> None:
        """Only a resume takes a grant."""
        question = self.caught_up(question)
        if verb == "stop":
            for loop in answers.commanded(self.store.get, question, self.policy):
                self.stop_loop(loop, MANUAL_STOP, question.now_ns)
        elif verb == "reset":
            self._reset(question)
        else:
            self._resume(question, grant or Grant())
        self.caught_up(question)

    def stop_loop(self, loop: LoopRef, finding: Finding, now_ns: int) -> None:
        self._command(StopRequested(loop, now_ns, finding=finding._plain()))

    def knows(self, question: Question) -> bool:
        return question.loop is not None or self.store.get(question.key) is not None

    def say_if_unknown(self, question: Question) -> None:
        if question.if_unknown is not None and not self.knows(question):
            self.publish([BlindSpotFound(None, question.now_ns, *question.if_unknown)])

    def caught_up(self, question: Question) -> Question:
        """Exchange news with the other processes about all that the answer depends on."""
        if not (self.store.is_shared and question.key):
            return question
        for fact in sharing.descriptions(self.store.get, question.loop) if question.loop else ():
            self.record([fact])
        is_up_to_date = self.store.catch_up(keys := self._keys_behind(question))
        question = sharing.placed_question(self.store.get, question)
        # What was read can name further trees and quotas.
        if is_up_to_date and (further := self._keys_behind(question) - keys):
            self.store.catch_up(further)
        return question

    def _reset(self, question: Question) -> None:
        for loop in answers.commanded(self.store.get, question, self.policy):
            conversations = conversations_in(self.store.get, loop, question.identity.conversation_id)
            for each in (*(conversation_loop(key, loop) for key in conversations), loop):
                # Redis may have lost it while another process still has a copy, so it is reset even if unknown.
                if each.span_id is not None or self.store.get(each.key) or self.store.is_shared:
                    self._command(ResetRequested(each, question.now_ns))

    def _resume(self, question: Question, grant: Grant) -> None:
        loops = answers.resumed(self.store.get, question)
        is_over_quota = False
        if self.quotas is not None:
            known = filter(None, map(self.find_loop, loops))
            accounts = {*question.accounts, *(account for loop in known for account in loop.identity.accounts)}
            if accounts:
                self.store.catch_up(accounts)
            for account, *_ in by_balance(used_up(self.quotas, accounts, question.now_ns)):
                self.quotas.grant(account, question.now_ns, grant.use)
            is_over_quota = bool(used_up(self.quotas, accounts, question.now_ns))
        for loop in loops:
            self._command(ResumeRequested(loop, question.now_ns, grant=grant, is_over_quota=is_over_quota))

    def _prepared(self, question: Question) -> Question:
        question = self.caught_up(question)
        self.say_if_unknown(question)
        return question

    def _ask_at_once(self, applied: Publish | None, events: Sequence[Event]) -> None:
        if applied is not None:
            applied(events)
        self._asker.take(self, events)

    def _keys_behind(self, question: Question) -> set[Key | Account]:
        tree, refs = self.store.get(question.key), [*(question.loop.outwards() if question.loop else ())]
        if tree is not None and isinstance(question.key, str):
            refs += tree.root.ref.outwards()
        elif tree is not None and len(refs) <= 1:
            refs += filter(None, (*list(tree.listed.values())[-_MAX_LOOPS_READ:], tree.last_ended))
        loops = filter(None, map(self.find_loop, refs))
        accounts = [account for loop in loops if _may_go_on(loop, question) for account in loop.identity.accounts]
        return {question.key, *(ref.key for ref in refs), *(question.accounts or self._service_accounts()), *accounts}

    def _with_quotas(self, question: Question) -> Question:
        has_quotas = question.accounts or self.policy.quotas or self._earlier_quotas or self.store.is_shared
        if self.quotas is None or not (has_quotas and question.key):
            return question
        known = answers.subject_of(self.store.get, question)
        subject = known or answers.whole_tree(question, self.policy)
        loop = self.find_loop(subject)
        if loop is not None and not (question.accounts or _may_go_on(loop, question)):
            return question  # a loop that has ended keeps what it was told
        remembered = loop.identity.accounts if loop else ()
        accounts = question.accounts or (*self._in_force(remembered, question), *self._service_accounts())
        if self.policy.quotas and not (accounts or remembered):
            return question  # so does one whose keys come only after its calls
        is_enforced = loop.state.is_enforced if loop else subject.policy.mode == "enforce"
        verdict = quota_stop(self.quotas, accounts, is_enforced, question.now_ns)
        is_warned = verdict.finding is None and loop is not None and loop.quota.action is Action.WARN
        question = question if is_warned else question._replace(quota=verdict)
        if known is None and verdict.finding is not None:
            question = question._replace(loop=subject)
        if facts := unrecorded_stop(self.store.get, question):
            self.record(facts)
        return question

    def _service_accounts(self) -> list[Account]:
        return [Account(quota, "") for quota in self.policy.quotas if quota.per is None]

    def _in_force(self, remembered: Sequence[Account], question: Question) -> Iterator[Account]:
        """A loop remembers its last call's accounts, whose quotas a new policy may have changed or removed.

        A caller inside the loop goes by this process's quotas. One outside may have no policy, and goes by the loop's.
        """
        for account in remembered:
            is_ours = account.quota in self._earlier_quotas
            if question.loop is not None and question.span_id and not is_ours:
                is_ours = all(account.quota not in ref.policy.quotas for ref in question.loop.outwards())
            quotas = self.policy.quotas if is_ours else [account.quota]
            yield from (Account(each, account.key) for each in quotas if each.label == account.quota.label)

    def _command(self, fact: Fact) -> None:
        """With several guards in one process, it is announced by the one that has counted the loop."""
        self._update([fact], self.store.publisher_of(fact.loop.key) or self.publish, None)

    def _update(self, facts: Sequence[Fact], publish: Publish, applied: Publish | None) -> None:
        for fact in facts:
            if fact.loop.is_in_a_joined_loop:
                applied = partial(self._update_outer_trees, facts, publish, applied)
                facts = [*facts, *self._outer_stop(fact)]
                break
        self.store.update(facts[0].loop.key, facts, publish, applied)

    def _outer_stop(self, fact: Fact) -> list[Fact]:
        """A tree cannot see the would-be stops of the trees around it."""
        around = [(ref, self.store.get(ref.key)) for ref in fact.loop.outwards() if ref.key != fact.loop.key]
        stopped = [ref for ref, tree in around if tree and ref.address in tree.would_be_stops]
        return [OuterStopSeen(stopped[-1], fact.time_ns)] if stopped else []

    def _update_outer_trees(
        self, facts: Sequence[Fact], publish: Publish, applied: Publish | None, events: Sequence[Event]
    ) -> None:
        _, *keys = dict.fromkeys(loop.key for fact in facts for loop in fact.loop.outwards())
        for key in keys:
            self.store.update(key, for_outer_trees(facts, events), publish)
        if applied is not None:
            applied(events)


def _may_go_on(loop: Loop, question: Question) -> bool:
    """A joined loop that is asked for by its id may be between two requests."""
    return loop.is_open or (question.named == "loop" and loop.ref.kind == "joined")
