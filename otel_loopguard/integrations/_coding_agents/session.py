"""Turns a session's hook events into facts, and the guard's decisions into answers.

Each turn is a joined loop, and each sub-agent an agent's loop inside it.
"""

import os
from pathlib import PurePath

from msgspec import Struct

from ..._core.budget import DEFAULT_BUDGET
from ..._core.decision import ADVICE_PREFIX, REFUSAL_PREFIX, Action, Decision, Reason
from ..._core.fingerprints import fingerprint_call
from ..._core.loops.answers import Question
from ..._core.loops.claims import Turn
from ..._core.loops.facts import CallsMade, Fact, IdentitySeen, LoopClosed, ModelReply
from ..._core.loops.identity import Account, Identity
from ..._core.loops.reference import LoopRef
from ..._core.state import GO_ON
from ..._core.steps import ToolCall
from ..._core.text import stable_key
from ..._guard.core import GuardCore
from ..._sources.transcripts import with_long_turns
from ..._sources.values import to_label, to_text
from .agents import AFTER_CALLS, BEFORE_CALL, CODEX, ENDS, GEMINI, PROMPTS, Agent, Answer, Call, HookEvent

_REMEMBERED_CALLS = 128


class Worker(Struct):
    """The main agent or a sub-agent, in one turn."""

    started_ns: int
    latest_ns: int
    """When its last call ended."""
    advised: str | None = None
    """The reason of the warning that it has been told of."""


class Notes(Struct):
    """What a session's next event needs of the earlier ones. It holds none of their text."""

    turn: str = ""
    """The turn's trace id."""
    workers: dict[str, Worker] = {}
    """By `agent_id`, which is "" for the main agent."""
    started: dict[str, int] = {}
    """When each of the latest calls began."""
    counted: list[str] = []
    positions: dict[str, bytes] = {}
    news: str = ""
    """For the main agent, of a sub-agent that was stopped."""
    prompt: int = 0
    is_prompt_a_hooks: bool = False


class Session:
    """Handles one event, and changes `notes` for the next."""

    def __init__(self, guard: GuardCore, agent: Agent, notes: Notes, event: HookEvent, now_ns: int) -> None:
        self._guard, self._agent, self._notes, self._event, self._now_ns = guard, agent, notes, event, now_ns
        # A quota that is not for each session is for all of the user's.
        session, per_session = to_label(event.session_id) or "", ("session.id", "gen_ai.conversation.id")
        accounts = tuple(Account(each, session if each.per in per_session else "") for each in guard.policy.quotas)
        self._identity = Identity(None, session, accounts)
        if not notes.turn:
            self._begin_turn()
        self._worker = notes.workers.setdefault(event.agent_id or "", Worker(now_ns, now_ns))
        self._loop = self._find_loop()
        quota = None if accounts else GO_ON  # one that stopped the turn may have been removed since
        self._question = Question(
            self._loop.key, now_ns, self._loop, True, accounts, quota=quota, identity=self._identity
        )

    def answer(self) -> Answer:
        event = self._event
        self._charge_usage()
        if event.hook_event_name in BEFORE_CALL:
            return self._before_call()
        if event.hook_event_name in AFTER_CALLS:
            self._count([event] if event.tool_calls is None else event.tool_calls)
            return self._after_calls()
        self._worker.latest_ns = self._now_ns
        if event.hook_event_name in PROMPTS:
            if not event.agent_id and self._is_from_a_person():
                self._begin_turn()
            return self._advise("")
        if event.hook_event_name in ENDS:
            # When another hook sends the agent back to work, Gemini CLI passes that hook's words on as a prompt.
            self._notes.is_prompt_a_hooks = event.stop_hook_active and self._agent is GEMINI
            if self._guard.find_loop(self._loop):
                self._guard.record([LoopClosed(self._loop, self._now_ns, may_resume=True)])
        return {}

    def _is_from_a_person(self) -> bool:
        event, notes = self._event, self._notes
        earlier, notes.prompt = notes.prompt, stable_key(event.prompt)
        return not (self._agent.is_automatic(event.prompt) or (notes.is_prompt_a_hooks and earlier == notes.prompt))

    def _begin_turn(self) -> None:
        """A turn that the person interrupted has had no event for its end."""
        notes, guard = self._notes, self._guard
        trees = [guard.store.get(int(notes.turn, 16)), guard.store.get(self._turn_id())] if notes.turn else []
        for loop in [loop for tree in trees if tree for loop in tree.loops.values() if loop.is_open]:
            guard.record([LoopClosed(loop.ref, loop.state.latest_ns)])
        notes.turn, notes.workers = os.urandom(16).hex(), {"": Worker(self._now_ns, self._now_ns)}

    def _turn_id(self) -> str:
        return f"{self._agent.name}-{self._notes.turn[:12]}"

    def _find_loop(self) -> LoopRef:
        event, turn, name, policy = self._event, self._notes.turn, self._agent.name, self._guard.policy
        if policy._source or policy.budget is DEFAULT_BUDGET:  # a budget that is made in code holds as it is
            policy = with_long_turns(policy)
        trace = LoopRef.of_tree(int(turn, 16), policy, self._notes.workers[""].started_ns)
        own = policy._for(name)
        title = to_label(f"{name}: {PurePath(event.cwd).name}") or name
        loop = LoopRef("joined", self._turn_id(), trace.trace_id, own, trace.started_ns, name, title, trace)
        if not event.agent_id:
            return loop
        name, number = to_label(event.agent_type) or "sub-agent", stable_key(turn + event.agent_id) % 2**64
        own = policy._for(name, own)
        return LoopRef(
            "agent", f"{number:016x}", trace.trace_id, own, self._worker.started_ns, name, name, loop, number
        )

    def _charge_usage(self) -> None:
        event = self._event
        if not self._loop.limits_usage and (event.hook_event_name in BEFORE_CALL or not event.transcript_path):
            return  # nothing depends on it, so the agent need not wait for the import
        from .usage import usage_facts

        # What a prompt finds was used by the turn before, which has not lasted until now.
        time_ns = self._worker.latest_ns if event.hook_event_name in PROMPTS else self._now_ns
        if facts := usage_facts(self._agent, event, self._loop, self._notes.positions, time_ns):
            self._guard.record([IdentitySeen(self._loop, time_ns, identity=self._identity), *facts])

    def _before_call(self) -> Answer:
        event, started, key = self._event, self._notes.started, _key_of(self._event)
        was_asked = event.tool_use_id in started  # the hook is in the user's settings and in the project's
        started[key] = self._now_ns
        if len(started) > _REMEMBERED_CALLS:
            del started[next(iter(started))]
        decision = self._guard.decision(self._question)
        if refusal := None if decision.should_stop or was_asked else self._refusal():
            decision = self._guard.decision(self._question)
        if decision.should_stop:
            reason = f"{REFUSAL_PREFIX}{decision.message} So is every call until the user writes again. Tell the user."
            return self._agent.refuse(event, reason) | self._end_turn(decision)
        return self._agent.refuse(event, refusal) if refusal else {}

    def _refusal(self) -> str | None:
        if not (self._loop.policy.tools or self._loop.policy.refuse_warned_calls):
            return None  # most policies refuse nothing, and need not wait for the import
        from ..._guard.call_checks import check_call

        event, question = self._event, self._question._replace(span_id=self._loop.span_id)
        turn, claim_id = Turn(self._identity.conversation_id, self._notes.turn), 0
        if self._agent is CODEX and event.tool_use_id and event.tool_name in self._loop.policy.tools:
            from .codex_failures import release_failed

            release_failed(self._guard, self._loop, event)
            claim_id = stable_key(event.tool_use_id)
        call = event.tool_name, event.tool_input
        check = check_call(self._guard, question, *call, read_turn=lambda: turn, claim_id=claim_id)
        return None if check else check.message

    def _count(self, calls: list[Call]) -> None:
        notes, worker, now_ns = self._notes, self._worker, self._now_ns
        calls = [call for call in calls if call.tool_use_id not in notes.counted]
        if not calls:
            return
        notes.counted = [*notes.counted, *filter(None, (call.tool_use_id for call in calls))][-_REMEMBERED_CALLS:]
        made, has_journal = [*map(self._tool_call, calls)], self._guard.has_journal
        tools = tuple(fingerprint_call(call, self._loop.policy, for_journal=has_journal) for call in made)
        # The time since the last call was the model's, and must not pass for patient waiting. A call that began
        # before the last one ended is of the same step.
        began_ns = min(call.started_ns for call in tools)
        reply = ModelReply(None, None, worker.latest_ns, began_ns, len(tools)) if began_ns >= worker.latest_ns else None
        facts: list[Fact] = [
            IdentitySeen(self._loop, now_ns, identity=self._identity),
            CallsMade(self._loop, now_ns, model=reply, tools=tools, is_for_journal=has_journal),
        ]
        worker.latest_ns = now_ns
        self._guard.record(facts)
        if self._loop.policy.tools:
            from ..._sources.spans.claim_notes import note_claims

            note_claims(self._guard, facts, self._identity.conversation_id, made)

    def _tool_call(self, call: Call) -> ToolCall:
        started_ns = self._notes.started.get(_key_of(call), self._now_ns - int((call.duration_ms or 0) * 1e6))
        arguments = to_text({} if call.tool_input is None else call.tool_input)
        name, (result, has_failed) = to_label(call.tool_name) or "tool", call.outcome()
        return ToolCall(name, arguments, self._agent.without_noise(result), has_failed, started_ns, self._now_ns)

    def _after_calls(self) -> Answer:
        decision, worker = self._guard.decision(self._question), self._worker
        if decision.should_stop:
            return self._end_turn(decision) | self._advise("" if self._agent.can_end_turn else decision.advice)
        reason = str(decision.reason) if decision.enforced and decision.action is Action.WARN else None
        told, worker.advised = worker.advised, reason
        return self._advise("" if reason in (None, told) else decision.advice)

    def _advise(self, advice: str) -> Answer:
        if not self._event.agent_id:
            advice, self._notes.news = f"{self._notes.news}\n{advice}".strip(), ""
        return self._agent.advise(self._event, advice) if advice else {}

    def _end_turn(self, decision: Decision) -> Answer:
        if not self._event.agent_id:
            outlook = "" if decision.reason == Reason.QUOTA else " Your next prompt starts afresh."
            return self._agent.end_turn(f"{ADVICE_PREFIX}Stopped. {decision.message}{outlook}")
        # No event follows for its end, and its parent is only told that it has finished.
        self._guard.record([LoopClosed(self._loop, self._now_ns, may_resume=True)])
        self._notes.news = f"{ADVICE_PREFIX}Stopped a sub-agent before it was done. {decision.message}"
        return self._agent.end_turn(self._notes.news)


def _key_of(call: Call) -> str:
    """Gemini CLI gives its calls no id."""
    return call.tool_use_id or str(stable_key(f"{call.tool_name}{call.tool_input}"))
