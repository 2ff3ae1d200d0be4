"""Judges a conversation from its messages: finds its loop, and counts the steps that the loop has not had."""

from collections.abc import Callable, Sequence
from itertools import chain, islice, takewhile
from time import time_ns
from typing import Any, NamedTuple

from msgspec.structs import replace

from .._core.decision import ADVICE_PREFIX, Action, Decision, Reason
from .._core.loops.facts import Fact, LoopOpened
from .._core.loops.loop import Loop
from .._core.loops.open_step import MAX_CALLS_IN_A_STEP
from .._core.steps import ToolCall
from .._core.text import stable_key
from .._sources.messages.history import PastStep, as_mapping, field_of, is_unique, opening_words, steps_newest_first
from .._sources.messages.parsing import Message, RequestedCall, read_message
from .._sources.spans.first_hand import FirstHandCall
from .._sources.usage import provider_usage
from .._sources.values import checksum, to_label
from .._stores.bookmarks import AwaitedCall, Bookmark, Bookmarks, Note
from .._stores.memory import MemoryStore
from .core import GuardCore
from .reporter import Caller, Reply, Reporter

_STEPS_FETCHED = 4
_MAX_NOTES = 256
_MAX_KEPT_ARGUMENTS = 2000
_REPORTS_OF_A_STEP = 128
"""A step's key is a multiple of this. Its results have the keys that follow."""


class _Found(NamedTuple):
    step: PastStep
    key: int
    bookmark: Bookmark | None


class Conversation:
    """One request's view of it. With no `loop_id`, each turn is a loop, known by the ids of its calls.

    Args:
        model: People see a turn under this name, since its id is made up.
        scope: Keeps apart conversations that must never be taken for one another, such as two tenants'.
        is_thread: Anthropic keeps the conversation, as OpenAI may with the Responses API.
        words_for: What to tell the model of a warning or a stop. It ends up in `bookmark.notes`.
    """

    def __init__(
        self,
        caller: Caller,
        bookmarks: Bookmarks,
        messages: Sequence[Any],
        loop_id: str | None,
        model: str | None,
        scope: str = "",
        *,
        is_thread: bool = False,
        words_for: Callable[[Decision], str | None] | None = None,
    ) -> None:
        self._caller, self._bookmarks, self._messages = caller, bookmarks, messages
        self._loop_id, self._is_thread, self._words_for = loop_id, is_thread, words_for
        self._scope = f"{scope}\n{loop_id}"
        self._title = None if loop_id else to_label(model) or "conversation"
        self._last_key: int | None = None
        self._latest: Decision | None = None
        self.bookmark = Bookmark(loop_id)

    def follow(self, previous_response_id: str | None = None, last_reply: Reply | None = None) -> Decision:
        """Count what is new. `last_reply` has the usage of the newest reply in the messages."""
        unread = self._unread(previous_response_id)
        if self._loop_id is None:
            self._follow_turns(unread, last_reply)
        else:
            self._enter(self._loop_id, is_known=True)
            for found in self._after_counted(unread):
                self._add(found, last_reply if found is unread[-1] else None)
        return self._latest or self.reporter.decision()

    def step_of(self, items: Sequence[Any]) -> PastStep:
        """`items` is the model's reply to this request, as a client appends it to its history."""
        if not items:  # the newest step would be the reply before
            end = len(self._messages)
            return PastStep(self._messages, end, end, end, "", ())
        return next(steps_newest_first([*self._messages, *items]))

    def count_reply(self, step: PastStep, reply: Reply, call: FirstHandCall) -> None:
        # A request that is sent again after its reply has more usage, but it is the same step.
        is_again = step.calls and (loop := self._loop()) and loop.assembler and loop.assembler.awaits_tools
        self.reporter.add_reply(_described(reply, step), call, is_step=not is_again)

    def mark_reply(self, step: PastStep, response_id: str | None, *, is_last: bool) -> None:
        """Let the next request find this loop. `is_last` says that the reply ends a stopped run."""
        if is_last and self._last_key is not None:
            self._bookmarks.put(self._last_key, replace(self.bookmark, has_answered=True))
        if step.calls:
            key = self._key_of(step)
            self._mark(step, key, time_ns(), response_id)
            self._bookmarks.put(key, self.bookmark)
        else:
            self.reporter.close()

    def mark_other_choice(self, step: PastStep) -> None:
        """The client may go on from this one, which is then the step that has been counted."""
        if step.calls and self.bookmark.position == step.start:
            self._bookmarks.put(self._key_of(step), self.bookmark)

    def mark_unanswered(self, ids: Sequence[str | None], call_ids: Sequence[str | None]) -> None:
        """The client will send no result for these calls, but a provider that keeps the reply waits for them.

        `ids` are the conversation's, or those of the reply, which a gateway may change, and of the calls left in it.
        """
        refused = tuple(AwaitedCall(call_id, "", None, None) for call_id in call_ids)
        for each in filter(None, ids):
            self._bookmarks.put(self._alias(f"refused {each}"), Bookmark(calls=refused))

    def unanswered_in(self, given_id: str) -> list[str | None]:
        ids = given_id, *(field_of(each, "call_id") for each in self._messages[:1])
        self._bookmarks.fetch(keys := [self._alias(f"refused {each}") for each in ids])
        return [call.id for call in next(filter(None, map(self._bookmarks.get, keys)), Bookmark()).calls]

    # Finding the place.

    def _unread(self, previous_response_id: str | None) -> list[_Found]:
        """The newest step that has a bookmark, and those after it."""
        if self._bookmarks.is_shared:
            every_key = (self._keys_to_try(step, previous_response_id) for step in steps_newest_first(self._messages))
            self._bookmarks.fetch(islice(chain.from_iterable(every_key), _STEPS_FETCHED))
        unread = []
        for step in steps_newest_first(self._messages):
            keys = self._keys_to_try(step, previous_response_id)
            key, bookmark = next(((key, each) for key in keys if (each := self._bookmarks.get(key))), (0, None))
            if not step.end:
                if bookmark is not None:
                    step.calls = [RequestedCall(each.id, each.name, each.arguments) for each in bookmark.calls]
                    unread.append(_Found(step, key, bookmark))
                break
            if bookmark is not None and step.start > bookmark.position and not _has_unique_id(step):
                bookmark = None  # the same reply once more
            unread.append(_Found(step, keys[0] if keys else 0, bookmark))
            is_earlier_turn = self._loop_id is None and not step.calls and step.until > step.end
            if bookmark is not None or (is_earlier_turn and self._words_for is None):
                break
        return unread[::-1]

    def _keys_to_try(self, step: PastStep, previous_response_id: str | None) -> list[int]:
        if step.end:
            return [self._key_of(step)] if step.calls or self._loop_id is not None else []
        answered = [call_id for message in step.following() for call_id, _ in message.results if call_id]
        return [self._alias(each) for each in (previous_response_id, *answered[:1]) if each and answered]

    def _key_of(self, step: PastStep) -> int:
        if _has_unique_id(step):
            return stable_key(f"{self._scope}\n{step.calls[0].id}")
        said = [(call.id, call.name) for call in step.calls] or (step.text.strip(), step.prompt)
        if self._loop_id is not None:
            return stable_key(f"{self._scope}\n{said}")
        before = read_message(as_mapping(step.messages[step.start - 1])) if step.start else Message()
        # Many conversations have such an id, so what is around the call must tell them apart.
        has_id_of_last = any(call.id == call_id for call in step.calls for call_id, _ in before.results)
        around = opening_words(step.messages), before.text, before.results, has_id_of_last and step.start
        return stable_key(f"{self._scope}\n{said}\n{around}")

    def _alias(self, call_or_response_id: str) -> int:
        return stable_key(f"{self._scope}\nawaits {call_or_response_id}")

    def _enter(self, loop_id: str | None, *, is_known: bool = False, core: GuardCore | None = None) -> None:
        caller = self._caller
        loop = caller.joined_loop(loop_id, self._title)
        self.reporter, self._latest = Reporter(core or caller.core, loop, caller.identity, caller.conversation()), None
        if is_known and caller.core.store.is_shared:
            caller.core.store.catch_up([loop.key])

    def _loop(self) -> Loop | None:
        return self.reporter.core.find_loop(self.reporter.loop)

    def _after_counted(self, unread: list[_Found]) -> list[_Found]:
        """The loop may have outlived the bookmarks, and it remembers only its latest steps."""
        if len(unread) < 2 or unread[0].bookmark is not None or (loop := self._loop()) is None:
            return unread
        reported = set(map(_step_key, loop.reported))
        counted = (at for at, each in enumerate(unread) if _report_key(each.step, each.key) in reported)
        return unread[max(counted, default=0) :]

    # Loops that have no id.

    def _follow_turns(self, unread: list[_Found], last_reply: Reply | None) -> None:
        first = unread[0].bookmark if unread else None
        self._enter(first.loop_id if first else None, is_known=first is not None)
        current_turn = max((at + 1 for at, each in enumerate(unread) if _ends_a_turn(each.step)), default=0)
        if first is not None and not current_turn and self._has_gone_elsewhere(unread[0].step, first):
            self._read_turn_again(unread[0].step, first)
            unread[0] = unread[0]._replace(bookmark=self.bookmark)
        is_in_a_turn = first is not None
        for at, found in enumerate(unread):
            if _ends_a_turn(found.step):
                is_in_a_turn = False
                continue
            if not is_in_a_turn or (at and self._is_written_after_a_stop(found.step)):
                # An earlier turn is judged only to find the advice that it had, so nothing of it is published.
                self._begin_turn(self._scratch() if at < current_turn else None)
                is_in_a_turn = True
            if found.step.calls or at > current_turn:
                self._add(found, last_reply if found is unread[-1] else None)
        if unread and (current_turn == len(unread) or self._has_new_prompt(unread[-1])):
            self._begin_turn()
        elif len(unread) > current_turn + 1 and not unread[-1].step.calls:
            self.reporter.close()

    def _begin_turn(self, core: GuardCore | None = None) -> None:
        self._enter(None, core=core)
        self.bookmark, self._last_key = Bookmark(notes=self.bookmark.notes, is_rebuilt=self.bookmark.is_rebuilt), None

    def _scratch(self) -> GuardCore:
        return GuardCore(self._caller.policy, MemoryStore(), lambda events: None, asking="never")

    def _has_gone_elsewhere(self, step: PastStep, bookmark: Bookmark) -> bool:
        """Whether the loop is forgotten, or has had steps that this history lacks, as when a user goes back."""
        if not step.end:
            return False
        if (loop := self._loop()) is None:
            return True
        last_result = next((key for key in reversed(loop.reported) if key != _step_key(key)), 0)
        return _step_key(last_result) not in (0, bookmark.step, bookmark.step_before)

    def _read_turn_again(self, last: PastStep, kept: Bookmark) -> None:
        """As a new loop. Its steps keep their advice, and no quota, outer loop or conversation counts them again."""
        self.bookmark, words_for, self._words_for = kept, self._words_for, None
        self._begin_turn()
        reporter, opened = self.reporter, LoopOpened(self.reporter.loop, time_ns())
        reporter.core.record([opened])
        self.reporter = Reporter(reporter.core, reporter.loop.replace(outer=None))
        newest_first = chain([last], steps_newest_first(self._messages[: last.start]))
        for step in reversed(list(takewhile(lambda step: step.calls, newest_first))):
            self._add(_Found(step, self._key_of(step), None), None)
        self._words_for, self.bookmark = words_for, replace(self.bookmark, advised=kept.advised)
        self.reporter = reporter
        reporter.record([opened])  # this puts it back in the loops around it

    def _is_written_after_a_stop(self, step: PastStep) -> bool:
        return step.prompt is not None and self.reporter.decision(asks_for_news=False).should_stop

    def _has_new_prompt(self, found: _Found) -> bool:
        """The user has written since these results were first sent."""
        before = found.bookmark.prompt if found.bookmark else None
        return before is not None and before != _prompt_in(found.step.following())

    # Counting.

    def _add(self, found: _Found, usage_of: Reply | None) -> None:
        step, key, bookmark = found
        if bookmark is not None and bookmark.prompt is not None and step.until < len(self._messages):
            self.bookmark = bookmark  # an earlier request has shown all of this step
            return
        reporter, now_ns, following = self.reporter, time_ns(), step.following()
        facts: list[Fact] = []
        if bookmark is not None:
            self.bookmark = bookmark
        else:
            # Nothing shows when the steps between were made, so the newest gets all the time since the bookmark.
            is_newest = step.until == len(self._messages)
            self._mark(step, key, (is_newest and self.bookmark.time_ns) or now_ns, None)
            if not step.text.startswith(ADVICE_PREFIX):
                reply = _described(usage_of or Reply(read_request=lambda: step.messages[: step.start]), step)
                facts += reporter.reply_facts(reply, self.bookmark.time_ns, self.bookmark.time_ns, self.bookmark.step)
        results = self._results(step, following, now_ns)
        loop = self._loop()
        # If the reply itself has ended the loop, as by its usage, its results would count as a further step.
        has_ended = not facts and loop is not None and loop.assembler is None
        new_results = []
        for number, result in () if has_ended else results.items():
            if (result_key := self.bookmark.step + number + 1) not in (loop.reported if loop else ()):
                call = reporter.fingerprint(result)
                if self.bookmark.calls:  # its arguments may be only a hash
                    call.call_key = self.bookmark.calls[number].call_key
                facts.append(reporter.results_fact([call], now_ns, result_key))
                new_results.append(result)
        if facts:
            reporter.record(facts, new_results)
        if self.bookmark.prompt is None and len(results) == len(step.calls[:MAX_CALLS_IN_A_STEP]):
            self.bookmark = replace(self.bookmark, time_ns=now_ns, prompt=_prompt_in(following))
        if self._words_for is not None and following:
            if bookmark is None:
                self.bookmark = replace(self.bookmark, is_rebuilt=True)
            self._advise(step, following, self._words_for)
        if key and self.bookmark is not bookmark:
            self._bookmarks.put(key, self.bookmark)
        self._last_key = key

    def _mark(self, step: PastStep, key: int, time_ns: int, response_id: str | None) -> None:
        before = self.bookmark
        place = self.reporter.loop.id, _report_key(step, key), before.step, step.start, time_ns
        self.bookmark = Bookmark(*place, before.notes, before.advised, before.is_rebuilt)
        is_awaited = step.calls and step.until == step.end
        if is_awaited and (self._is_thread or field_of(step.messages[-1], "type") is not None):
            awaiting = replace(self.bookmark, calls=tuple(map(self._awaited, step.calls[:MAX_CALLS_IN_A_STEP])))
            for each in filter(None, (response_id, *(call.id for call in awaiting.calls))):
                self._bookmarks.put(self._alias(each), awaiting)

    def _awaited(self, call: RequestedCall) -> AwaitedCall:
        call_key, arguments = self.reporter.fingerprint(ToolCall(call.name, call.arguments)).call_key, call.arguments
        if arguments is not None and (self._bookmarks.is_shared or len(arguments) > _MAX_KEPT_ARGUMENTS):
            arguments = f'{{"hash": "{call_key}"}}'
        return AwaitedCall(call.id, call.name, arguments, call_key)

    def _results(self, step: PastStep, following: list[Message], now_ns: int) -> dict[int, ToolCall]:
        """By the number of their call."""
        results = [(*result, at in each.failures) for each in following for at, result in enumerate(each.results)]
        by_id = {result[0]: result for result in results}
        found = {}
        for number, call in enumerate(step.calls[:MAX_CALLS_IN_A_STEP]):
            result = by_id.get(call.id) if len(by_id) == len(results) else dict(enumerate(results)).get(number)
            if result is not None:
                found[number] = ToolCall(call.name, call.arguments, result[1], result[2], self.bookmark.time_ns, now_ns)
        return found

    def _advise(self, step: PastStep, following: list[Message], words_for: Callable[[Decision], str | None]) -> None:
        """Each warning is told once, at the end of the step's last result."""
        is_newest = step.until == len(self._messages)
        decision = self.reporter.decision(asks_for_news=is_newest)
        self._latest = decision if is_newest else None
        told = None if decision.action is Action.CONTINUE else f"{decision.action} {decision.reason}"
        if told == self.bookmark.advised:
            return
        if self._bookmarks.is_shared and decision.reason == Reason.JUDGED_STUCK and (loop := self._loop()):
            decision = loop.decision()  # the judge's own words may quote content, which no store may hold
        self.bookmark = replace(self.bookmark, advised=told)
        numbered = list(enumerate(following, step.end))
        on_results = [(at, each.results[-1][0] or "") for at, each in numbered if each.results]
        on_prompts = [(at, None) for at, each in numbered if each.role == "user"]
        if told and (places := on_results or on_prompts) and (words := words_for(decision)):
            position, call_id = places[-1]
            notes = (*self.bookmark.notes[1 - _MAX_NOTES :], Note(position, call_id, words))
            self.bookmark = replace(self.bookmark, notes=notes)


def observe(
    core: GuardCore, bookmarks: Bookmarks, messages: Sequence[Any], loop_id: str | None, usage: Any, model: str | None
) -> Decision:
    """It stands apart from any spans, which may be reporting the same calls."""
    used = None if usage is None else provider_usage(as_mapping(usage))
    conversation = Conversation(Caller(core, ignores_spans=True), bookmarks, messages, loop_id, model)
    return conversation.follow(None, Reply(usage=used, model=model, read_request=lambda: messages))


def _report_key(step: PastStep, key: int) -> int:
    return _step_key(key if _has_unique_id(step) else stable_key(f"{key} {step.start}"))


def _step_key(report_key: int) -> int:
    return report_key - report_key % _REPORTS_OF_A_STEP


def _described(reply: Reply, step: PastStep) -> Reply:
    reply.text, reply.calls, reply.prompt, reply.position = step.text, step.calls, step.prompt, step.start
    return reply


def _has_unique_id(step: PastStep) -> bool:
    """Some servers make a call's id from the name of its tool, which can be long."""
    return bool(step.calls) and is_unique((step.calls[0].id or "").replace(step.calls[0].name, ""))


def _ends_a_turn(step: PastStep) -> bool:
    return not step.calls and step.until > step.end


def _prompt_in(messages: list[Message]) -> str:
    written = [each.text for each in messages if each.role == "user" and not each.text.startswith(ADVICE_PREFIX)]
    return checksum("".join(written))
