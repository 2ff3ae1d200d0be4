"""One request to a model and its reply, as the guard edits them. Nothing here sends anything."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ..._core.decision import Decision, Finding, Reason
from ..._guard.call_checks import CheckedBy
from ..._guard.conversation import Conversation
from ..._guard.guard import Guard
from ..._guard.reporter import Caller, Reply
from ..._sources.messages.history import is_unique
from ..._sources.messages.parsing import RequestedCall
from ..._sources.pricing import was_cut_off_by
from ..._sources.spans.duplicates import OPENING_TOKENS
from ..._sources.usage import provider_usage
from ..._sources.values import to_text
from .._verdict import METADATA_KEY
from .._words import OnStop, closing_message, is_limit, last_call_note, warning_note
from .formats import RESPONSES, Api, Json, finish_reason
from .requests import made_up_id, missing_results, read_id, with_notes

_UNREADABLE = (
    "A model's request or reply could not be read ({}), so it was passed on unchanged, and its step is not guarded. "
    "The guard reads Chat Completions, Responses and Anthropic Messages."
)
_NO_QUOTA_KEY = (
    "A request to a model has no {0.per}, so the quota {0.label} does not count it. Set {0.per} on a span around a "
    "wrapped client's call. The gateway takes it from the request or its key."
)
_SHAPE_ERRORS = (TypeError, KeyError, IndexError, AttributeError, ValueError, RecursionError)


class Exchange:
    """Making it counts what is new in the request. Then send `request`, unless there is a `closing` to give instead.

    Args:
        scope: As for `Conversation`.
        is_summary: The client would take a closing message for the summary of its history. Only a quota stops it.
    """

    def __init__(
        self,
        guard: Guard,
        caller: Caller,
        api: Api,
        request: Json,
        on_stop: OnStop,
        scope: str = "",
        is_summary: bool = False,
    ) -> None:
        self.guard, self.api, self._on_stop, self._is_summary = guard, api, on_stop, is_summary
        messages, model, thread = _history_of(request, api), request.get("model"), request.get("thread") or {}
        if request.get("functions"):
            say_unreadable(guard, "it has `functions`, which `tools` has replaced")
        for quota in set(guard.policy.quotas).difference(account.quota for account in caller.identity.accounts):
            guard._problems.warn(_NO_QUOTA_KEY.format(quota))
        self._conversation = Conversation(
            caller, guard._bookmarks, messages, None, model, scope, is_thread=bool(thread), words_for=self._words_for
        )
        request, unanswered = self._from_real_response(request)
        decision = self._conversation.follow(_previous_id(request))
        self._reporter, bookmark = self._conversation.reporter, self._conversation.bookmark
        if bookmark.notes or unanswered:
            noted = with_notes(messages, bookmark.notes, "input_text" if api is RESPONSES else "text")
            request = {**request, api.history: [*missing_results(unanswered, messages), *noted]}
        self.request, self.loop, self.may_lack_notes = request, self._reporter.loop, bookmark.is_rebuilt
        self.stop = decision if decision.should_stop and (decision.reason == Reason.QUOTA or not is_summary) else None
        self.closing: str | None = None
        self._call = caller.begin_call()
        if self.stop and (on_stop != "answer" or bookmark.advised is None or bookmark.has_answered):
            self.close()
        elif self.stop and (request.get("tools") or thread):
            self.request = {**request, "tool_choice": api.no_tools}

    def close(self) -> None:
        """End a stopped run without the model."""
        self.closing = self.stop and closing_message(self.stop, self._on_stop)
        self.end_call()
        self._mark_unanswered(_calls_answered_in(self.request))
        self._reporter.close(may_resume=True)

    def end_call(self) -> None:
        """No reply has come."""
        self._call.end()

    def closing_reply(self) -> Json:
        reply = self.api.empty_reply(self.request.get("model", ""))
        self.api.leave_out(reply, (), self.closing)
        if self.api is RESPONSES:
            previous = self.request.get("previous_response_id")
            reply["id"] = made_up_id(previous, _calls_answered_in(self.request) if previous else [])
        return self.marked(reply)

    def marked(self, reply: Json) -> Json:
        """With the stop, if there is one, for `stop_decision`."""
        return {**reply, METADATA_KEY: self.stop.to_dict()} if self.stop else reply

    def look_for_a_stop(self) -> None:
        """A stop that came while the model was called keeps the reply's calls from running.

        A used-up limit does not, since the reply has been paid for. A final answer needs their results.
        """
        decision = self._reporter.decision(asks_for_news=False)
        waits_for_answer = self._on_stop == "answer" and decision.reason != Reason.MANUAL
        if decision.should_stop and not (self.stop or self._is_summary or is_limit(decision) or waits_for_answer):
            self.stop = decision

    def may_refuse(self, tool: str) -> bool:
        policy = self.loop.policy
        is_limited = any(each.max_identical_calls for name, each in policy.tools.items() if tool in (name, ""))
        return self.stop is not None or is_limited or policy.refuse_warned_calls

    def take_reply(self, reply: Json, model: str | None = None, *, is_streamed: bool = False) -> bool:
        """Count the reply, and take out the calls that may not run. Returns whether that has changed it."""
        if reply.get("status") in ("queued", "in_progress") and not reply.get("output"):
            # The client fetches the reply later, and its next request may show it.
            self.end_call()
            self._mark_unanswered([])
            say_unreadable(self.guard, "it is made in the background")
            return False
        said = self._conversation.step_of(self.api.items(reply))
        if said.calls and not is_streamed:
            self.look_for_a_stop()
        self._conversation.count_reply(said, self._report(reply, model), self._call)
        refused = [call for call in said.calls if self._refusal(call, "client")]
        refused_ids = [call.id for call in refused]
        self._mark_unanswered(refused_ids)
        is_unanswered = self.stop is not None and not said.text.strip()
        if refused or is_unanswered:
            if len(refused) == len(said.calls):
                self.stop = self.stop or self._stop_for(refused[-1])
                self.closing = closing_message(self.stop, self._on_stop)
            self.api.leave_out(reply, refused_ids, self.closing)
            left = [call.id for call in said.calls if call not in refused and is_unique(call.id)]
            self._conversation.mark_unanswered([reply.get("id"), *left], refused_ids)
            said = self._conversation.step_of(self.api.items(reply))
        self._conversation.mark_reply(said, reply.get("id"), is_last=self.stop is not None)
        are_edited = [self._take_other_choice({"choices": [each]}) for each in reply.get("choices", ())[1:]]
        if self._reporter.core.store.is_shared:  # the next request may go to another worker
            self._reporter.core.store.catch_up([self.loop.key])
        return bool(refused) or is_unanswered or any(are_edited)

    def take_broken_reply(self, reply: Json, model: str | None, deltas: str) -> None:
        """A stream that broke off is no step, and ends no turn, but it has been paid for.

        `deltas` is what the model wrote, in the Responses API. There the reply has only the items that were finished.
        """
        report = self._report(reply, model)
        report.text = deltas or to_text(self.api.items(reply)) or ""
        if report.usage and report.usage.output_tokens <= OPENING_TOKENS and self.loop.limits_usage:
            report.usage = replace(report.usage, output_tokens=0)  # it has only the count that it began with
        self._reporter.add_reply(report, self._call, is_step=False)
        self._mark_unanswered([])

    def take_failure(self, error: BaseException, model: str | None = None) -> None:
        """After a time-out or a cancellation, the provider bills the call all the same."""
        if self._call.ended_ns is None and self.loop.limits_usage and was_cut_off_by(error):
            self._reporter.add_reply(self._report({}, model), self._call, is_step=False)
        self.end_call()

    def _mark_unanswered(self, call_ids: list[str | None]) -> None:
        """OpenAI refuses all further requests in one of its conversations until each call has a result."""
        if conversation_id := _conversation_id(self.request):
            self._conversation.mark_unanswered([conversation_id], call_ids)

    def _report(self, reply: Json, model: str | None) -> Reply:
        return Reply(
            usage=provider_usage(reply.get("usage")),
            model=model or reply.get("model") or self.request.get("model"),
            hit_token_cap=finish_reason(reply) in ("length", "max_tokens", "max_output_tokens"),
            follows=_previous_id(self.request) or "",
            read_request=lambda: self.request,
        )

    def _from_real_response(self, request: Json) -> tuple[Json, list[str | None]]:
        """Also returns the calls whose results the provider waits for, and the client will not send."""
        if conversation_id := _conversation_id(request):
            return request, self._conversation.unanswered_in(conversation_id)
        if not (given := _previous_id(request)):
            return request, []
        if self.api is not RESPONSES:
            # When Anthropic does not know a thread, its client sends the whole history, as the guard has edited it.
            unknown = {"type": "continue", "previous_message_id": self.api.empty_reply("")["id"]}
            return {**request, "thread": unknown} if self._conversation.unanswered_in(given) else request, []
        real_id, unanswered = read_id(given)
        if real_id != given:
            return {**request, "previous_response_id": real_id}, unanswered
        return request, self._conversation.unanswered_in(given)

    def _take_other_choice(self, reply: Json) -> bool:
        """The client may act on any choice, so the calls of each count. Returns whether this one has changed."""
        said = self._conversation.step_of(self.api.items(reply))
        refusals = [(call.id, words) for call in said.calls if (words := self._refusal(call, "client's other choice"))]
        if refusals:
            closing = refusals[-1][1] if len(refusals) == len(said.calls) else None
            self.api.leave_out(reply, dict(refusals), closing)
        self._conversation.mark_other_choice(self._conversation.step_of(self.api.items(reply)))
        return bool(refusals)

    def _refusal(self, call: RequestedCall, checked_by: CheckedBy) -> str | None:
        if self.stop is not None:
            return self.closing or closing_message(self.stop)
        if not self.may_refuse(call.name):
            return None
        check = self._reporter.check_call(call.name, call.arguments, _schema_of(call.name, self.request), checked_by)
        return None if check else check.message

    def _stop_for(self, call: RequestedCall) -> Decision:
        """A refusal cannot be given to the model as a result, because the client would never send it back."""
        message = f"The model asked for a call to {call.name} that is not allowed again, so it did not run."
        self._reporter.stop(Finding(reason=Reason.REFUSED_CALLS, message=message, evidence={"tool": call.name}))
        return self._reporter.decision()

    def _words_for(self, decision: Decision) -> str | None:
        if decision.should_stop:
            return last_call_note(decision) if self._on_stop == "answer" else None
        return warning_note(decision)


@contextmanager
def passing_on(guard: Guard) -> Iterator[None]:
    """After a fault in the block, the code that follows it passes the request or the reply on as it is."""
    try:
        yield
    except _SHAPE_ERRORS as error:
        say_unreadable(guard, type(error).__name__)
    except Exception as error:
        guard._problems.fault("client hook", error)


def say_unreadable(guard: Guard, cause: str) -> None:
    guard._problems.warn(_UNREADABLE.format(cause))


def _history_of(request: Json, api: Api) -> list[Json]:
    messages = request.get(api.history, []) if api is RESPONSES else request[api.history]
    if api is RESPONSES and isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    if not isinstance(messages, list):
        raise TypeError("the messages are not a list")
    return messages


def _previous_id(request: Json) -> Any:
    """That of the reply which the request goes on from, if the provider keeps the conversation."""
    return request.get("previous_response_id") or (request.get("thread") or {}).get("previous_message_id")


def _conversation_id(request: Json) -> Any:
    given = request.get("conversation")
    return given.get("id") if isinstance(given, dict) else given


def _calls_answered_in(request: Json) -> list[str | None]:
    items = request["input"] if isinstance(request.get("input"), list) else []
    return [each["call_id"] for each in items if "output" in each and "call_id" in each]


def _schema_of(tool: str, request: Json) -> object:
    offered = (each.get("function") or each for each in request.get("tools") or ())
    found: Json = next((each for each in offered if each.get("name") == tool), {})
    return found.get("parameters") or found.get("input_schema")
