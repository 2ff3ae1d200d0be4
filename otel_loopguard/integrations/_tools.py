"""What every framework's hook does about a tool call: ask whether it may run, and tell the guard how it went."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from opentelemetry.trace import get_current_span

from .._core.decision import ADVICE_PREFIX
from .._core.loops.claims import Turn
from .._core.text import stable_key
from .._guard.call_checks import CallCheck, check_call, note_turn
from .._sources.call_keys import limits_calls
from .._sources.spans.open_spans import process_spans
from .._sources.spans.reading import Report
from .._sources.values import to_text
from ._hook import may_run_tools
from ._host import contained, current_processor, off_the_event_loop
from ._words import NOT_RUN

ReadTurn = Callable[[], Turn | None]


@dataclass(frozen=True, slots=True)
class Permit:
    """Run the tool inside `with permit:`, so that one that raises does not count."""

    refusal: str | None = None
    """Give this as the result, and do not run the tool."""
    check: CallCheck = CallCheck()  # noqa: RUF009

    def fail(self, failure: object) -> None:
        """The call failed with this exception or text. It still counts if it may have had its effect."""
        with contained():
            self.check._fail(failure)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.fail(error)


def check_tool(name: str, arguments: object, parameters: Callable[[], Any], turn: ReadTurn = lambda: None) -> Permit:
    """Whether this call may run. `parameters` gives a JSON Schema, a pydantic model or a function."""
    with contained():
        if processor := current_processor():
            if not may_run_tools():
                return Permit(NOT_RUN)
            read_schema, read_turn = partial(_or_none, lambda: _schema_of(parameters())), partial(_or_none, turn)
            core, question = processor._ask(None, None, "call")
            check = check_call(core, question, name, arguments, read_schema=read_schema, read_turn=read_turn)
            return Permit(check=check) if check.allowed else Permit(check.message)
    return Permit()


async def acheck_tool(
    name: str, arguments: object, parameters: Callable[[], Any], turn: ReadTurn = lambda: None
) -> Permit:
    return await off_the_event_loop(check_tool, name, arguments, parameters, turn)


def tell_turn(turn: ReadTurn) -> None:
    """Before a model call, in a framework that does not show the messages to a tool's hook."""
    with contained():
        if (processor := current_processor()) and limits_calls(processor.policy):
            core, question = processor._ask(None, None, "call")
            if question.loop is not None:
                note_turn(core, question, question.loop, turn())


def turn_of(conversation: object, messages: Iterable[tuple[str, object]] = ()) -> Turn:
    """`messages` has the role and the text of each message that neither calls a tool nor holds a result.

    A retry that adds the user's message once more is the same turn, since no reply has come between.
    """
    label, replies = "", 0
    for role, text in messages:
        if role in ("assistant", "ai", "model"):
            replies += bool(text)
        elif role in ("user", "human") and (words := str(text or "").partition(ADVICE_PREFIX)[0].strip()):
            label = f"{replies} {stable_key(words)}"
    return Turn(str(conversation) if conversation else None, label)


def report_content(name: str, arguments: object, result: object) -> None:
    """Call it under a tool's span that lacks the arguments and the result. They are not exported."""
    with contained():
        if known := process_spans.find(get_current_span().get_span_context()):
            known.report = known.report or Report()
            known.report.attributes["gen_ai.tool.name"] = name
            known.report.attributes["gen_ai.tool.call.arguments"] = to_text(arguments)
            known.report.attributes["gen_ai.tool.call.result"] = "null" if result is None else to_text(result)


def _or_none(read: Callable[[], Any]) -> Any:
    """The limit must hold even if a framework does not have what is read."""
    with contained():
        return read()


def _schema_of(parameters: Any) -> object:
    if parameters is None or isinstance(parameters, Mapping):
        return parameters
    if hasattr(parameters, "model_json_schema"):
        return parameters.model_json_schema()
    taken = inspect.signature(parameters).parameters.values()
    return {
        "properties": {each.name: {} if each.default is each.empty else {"default": each.default} for each in taken},
        "additionalProperties": any(each.kind is each.VAR_KEYWORD for each in taken),
    }
