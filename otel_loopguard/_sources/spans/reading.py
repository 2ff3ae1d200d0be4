"""Everything that one span says to the guard."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import StatusCode

from ..._core import names
from ..._core.convergence import Score
from ..._core.loops.blind_spots import BlindSpot
from ..._core.loops.facts import Ending
from ..._core.policy import Policy
from ..._core.steps import Round, ToolCall, Usage
from ..values import Attributes, first_value, to_content, to_label, to_loop_id, to_number
from . import blind_spots
from .calls import Dialect, Kind, ModelCall
from .dialects import claude_code, genai, haystack, langfuse, llamaindex, openinference, openllmetry, vercel

# Where a span has the attributes of several, the first that knows its kind reads it.
_DIALECTS: tuple[Dialect, ...] = (
    openinference,
    openllmetry,
    langfuse,
    vercel,
    haystack,
    llamaindex,
    claude_code,
    genai,
)
_DIALECT_KEYS = frozenset().union(*(dialect.KEYS for dialect in _DIALECTS))
_VENDOR_KEYS = _DIALECT_KEYS - genai.KEYS
_ROUND_KEYS = frozenset({names.FINDING, names.CONFIDENCE, names.PROGRESS})
_LOOP_KEYS = frozenset({names.NAME, names.ID, names.TARGET})
_MARK_KEYS = _DIALECT_KEYS | _LOOP_KEYS | {names.TURN}
ITERATION_KEYS = frozenset({names.ERROR_SIGNAL, names.SCORE, names.ATTEMPT})
RELEVANT_KEYS = _MARK_KEYS | _ROUND_KEYS | ITERATION_KEYS
_OWN_KEYS = _ROUND_KEYS | _LOOP_KEYS | {names.TURN, names.WORKER}
_ERROR = StatusCode.ERROR  # `Status.is_ok` looks it up at each call, which Python 3.11 is slow at
_MAX_REFERENCE = 2048
_USER_KEYS = (
    "user.id",
    "enduser.id",
    "enduser.pseudo.id",
    "langfuse.user.id",
    "traceloop.association.properties.user_id",
    "ai.telemetry.metadata.userId",
)
_CONVERSATION_KEYS = (
    "gen_ai.conversation.id",
    "session.id",
    "langfuse.session.id",
    "traceloop.association.properties.session_id",
    "traceloop.association.properties.thread_id",
    "gcp.vertex.agent.session_id",
    "ai.telemetry.metadata.sessionId",
)
IDENTITY_KEYS = frozenset({*_USER_KEYS, *_CONVERSATION_KEYS})


class Marks(Struct, frozen=True):
    """What a span's attributes say about the loop that it is."""

    name: str | None = None
    loop_id: str | None = None
    agent: str | None = None
    target: float | None = None
    turn: str | None = None


NO_MARKS = Marks()


class Report(Struct):
    """What the code that opened a span tells the guard directly. None of it depends on the SDK keeping it."""

    attributes: Attributes = {}
    thought: str | None = None
    calls: list[ToolCall] = []
    usage_by_model: dict[str | None, Usage] = {}
    """The parts of the usage in `attributes`."""
    policy: Policy | None = None
    speaks_for_tools: bool = False
    """Tool spans right under this span are ignored, because the code that opened it reports each call itself."""


class Reading(Struct):
    """Of a span that has ended."""

    span: ReadableSpan
    attributes: Attributes
    scope: str
    started_ns: int
    ended_ns: int
    has_failed: bool
    is_iteration: bool = False
    score: Score | None = None
    round: Round | None = None
    turn: str | None = None
    worker: str | None = None
    marks: Marks = NO_MARKS
    kind: Kind | None = None
    """None unless it has a model call or tool calls."""
    model: ModelCall | None = None
    tools: tuple[ToolCall, ...] = ()
    blind_spots: tuple[BlindSpot, ...] = ()
    fault: Exception | None = None
    """What kept the rest from being read."""
    price_later: Callable[[], None] | None = None
    """To be called when the catalogue has been loaded, and the span's facts recorded."""

    @property
    def is_work(self) -> bool:
        return self.is_iteration or self.kind not in (None, "agent")

    @property
    def ending(self) -> Ending:
        return "failed" if self.has_failed else "completed"


def attributes_of(span: ReadableSpan) -> Attributes:
    # Iterating would take the span's lock, which the thread may hold if a finaliser has interrupted it.
    return span.attributes.copy()  # type: ignore[attr-defined,no-any-return]


def read_outline(span_name: str, attributes: Attributes) -> tuple[Kind | None, Marks]:
    """What a span is, without parsing its content."""
    if _MARK_KEYS.isdisjoint(attributes):
        return None, NO_MARKS
    dialect, kind = _classify(span_name, attributes)
    return kind, _marks(span_name, attributes, dialect if kind == "agent" else None)


def read_identity(attributes: Mapping[str, Any]) -> tuple[str | None, str | None]:
    """The user and the conversation that a span names, in any dialect's spelling."""
    return to_label(first_value(attributes, *_USER_KEYS)), to_label(first_value(attributes, *_CONVERSATION_KEYS))


def read_span(span: ReadableSpan, attributes: Attributes, report: Report | None) -> Reading:
    """The counts are read first, so that limits still hold if a later part fails. `attributes` gains the report's."""
    if report is not None:
        attributes |= report.attributes
    scope, ended_ns, has_failed = span.instrumentation_scope, span.end_time or 0, span.status.status_code is _ERROR
    reading = Reading(span, attributes, scope.name if scope else "", span.start_time or ended_ns, ended_ns, has_failed)
    try:
        if not ITERATION_KEYS.isdisjoint(attributes):
            reading.is_iteration = True
            _read_score(attributes, reading)
        dialect, kind = (None, None) if _DIALECT_KEYS.isdisjoint(attributes) else _classify(span.name, attributes)
        if kind == "agent" or not _OWN_KEYS.isdisjoint(attributes):
            _read_own_attributes(attributes, dialect, kind, reading)
        if dialect is not None and kind is not None:
            _read_call(dialect, kind, reading)
    except Exception as error:
        reading.fault = error
    if report is not None and (report.thought is not None or report.calls or reading.model):
        reading.kind, reading.model, reading.tools = "model", reading.model or ModelCall(), tuple(report.calls)
        reading.model.thought, reading.model.has_content = report.thought, True
    return reading


def _read_own_attributes(attributes: Attributes, dialect: Dialect | None, kind: Kind | None, reading: Reading) -> None:
    if names.TURN in attributes:
        reading.turn = to_label(attributes[names.TURN])
    if names.WORKER in attributes:
        reading.worker = to_label(attributes[names.WORKER])
    if kind == "agent" or not _LOOP_KEYS.isdisjoint(attributes):
        reading.marks = _marks(reading.span.name, attributes, dialect if kind == "agent" else None)
    if not _ROUND_KEYS.isdisjoint(attributes):
        reading.round = _read_round(attributes)
        reading.is_iteration |= kind not in ("model", "tool")


def _read_call(dialect: Dialect, kind: Kind, reading: Reading) -> None:
    span, attributes, is_tool = reading.span, reading.attributes, kind in ("tool", "retrieval")
    try:
        if is_tool:
            tool = dialect.read_tool(span, attributes)
            reading.tools = (tool.as_call(span, reading.started_ns, reading.ended_ns, has_failed=reading.has_failed),)
            reading.kind = kind
        elif (model := dialect.read_model(span, attributes)).usage or kind != "agent":
            model.has_failed = kind != "agent" and (reading.has_failed or "error.type" in attributes)
            reading.kind, reading.model = kind, model
    except Exception:
        if kind != "agent":  # a call that cannot be read is still a step
            reading.kind = kind
            reading.tools, reading.model = ((ToolCall("tool"),), None) if is_tool else ((), ModelCall())
        raise


def _classify(span_name: str, attributes: Attributes) -> tuple[Dialect | None, Kind | None]:
    if _VENDOR_KEYS.isdisjoint(attributes):
        return (None, None) if genai.KEYS.isdisjoint(attributes) else (genai, genai.kind(span_name, attributes))
    is_claimed = False
    for dialect in _DIALECTS:
        if dialect.KEYS.isdisjoint(attributes):
            continue
        # Token counts alone do not make a model call of what another dialect calls a chain or a workflow.
        if is_claimed and dialect is genai and not genai.knows_operation(attributes):
            break
        if kind := dialect.kind(span_name, attributes):
            return dialect, kind
        is_claimed = True
    return None, None


def _marks(span_name: str, attributes: Attributes, agent_dialect: Dialect | None) -> Marks:
    name, loop_id, target = attributes.get(names.NAME), attributes.get(names.ID), attributes.get(names.TARGET)
    turn = attributes.get(names.TURN)
    if name is None and loop_id is None and target is None and turn is None and agent_dialect is None:
        return NO_MARKS
    agent = None if agent_dialect is None else to_label(agent_dialect.agent_name(span_name, attributes)) or "agent"
    return Marks(to_label(name), to_loop_id(loop_id), agent, to_number(target), to_label(turn))


def _read_score(attributes: Attributes, reading: Reading) -> None:
    is_score = names.ERROR_SIGNAL not in attributes
    key = names.SCORE if is_score else names.ERROR_SIGNAL
    if key not in attributes:
        return
    value = to_number(attributes[key])
    if value is None or (value < 0 and not is_score):
        reading.blind_spots += (blind_spots.bad_value(key),)
        return
    target = None
    if names.TARGET in attributes and (target := to_number(attributes[names.TARGET])) is None:
        reading.blind_spots += (blind_spots.bad_value(names.TARGET),)
    output_ref = to_label(attributes[names.OUTPUT_REF], _MAX_REFERENCE) if names.OUTPUT_REF in attributes else None
    reading.score = Score(value, is_score, target, output_ref)


def _read_round(attributes: Attributes) -> Round:
    progress = to_number(attributes.get(names.PROGRESS))
    return Round(
        to_content(attributes.get(names.FINDING)),
        to_number(attributes.get(names.CONFIDENCE)),
        None if progress is None else progress > 0,
    )
