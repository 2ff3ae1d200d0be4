"""One iteration of a `loop()`, and what it can report."""

from typing import Any

from opentelemetry.trace import Span

from ._core import names
from ._core.steps import ToolCall, Usage
from ._own_span import OwnSpan
from ._sources.spans.dialects import genai
from ._sources.usage import make_usage
from ._sources.values import to_arguments, to_content, to_label, to_number

_UNSET: Any = object()


class Attempt:
    """One iteration of a `Run`, and its span."""

    def __init__(self, number: int, span: OwnSpan) -> None:
        self._number, self._span = number, span
        self._output: Any = None
        span.set_attributes({names.ATTEMPT: number})

    @property
    def number(self) -> int:
        """Counted from 1."""
        return self._number

    @property
    def span(self) -> Span:
        return self._span.span

    def report(
        self,
        *,
        error_signal: object = None,
        score: object = None,
        output: Any = _UNSET,
        output_ref: str | None = None,
        thought: str | None = None,
        tool: str | None = None,
        arguments: object = None,
        result: object = _UNSET,
        is_error: bool = False,
        model: str | None = None,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        cached_tokens: int | None = None,
        cost_usd: float | None = None,
        finding: str | None = None,
        confidence: float | None = None,
        progress: bool | None = None,
        turn: str | int | None = None,
        worker: str | None = None,
    ) -> None:
        """Say how the attempt went. It is judged when it ends.

        Call it as often as you like: tool calls and usage add up, and the rest is replaced. Outputs, thoughts,
        arguments, results and findings stay in this process, and are not put on the span.

        Args:
            error_signal: How wrong the output is. A list, such as that of failing tests, counts as its length.
            score: The same, where higher is better.
            output: Kept, as it is and not as a copy, for as long as it is the best.
            output_ref: Where the output is, such as a commit.
            tool: The name of a tool that was called with `arguments` and gave `result`. What is left out
                is unknown, so give `{}` for no arguments.
        """
        if tool is None and (arguments is not None or result is not _UNSET):
            raise TypeError("report() needs the tool's name with its arguments or result: pass tool=...")
        report = self._span.report
        if output is not _UNSET:
            self._output = output
        if thought is not None:
            report.thought = to_content(thought)
        if tool is not None:
            returned = None if result is _UNSET else "null" if result is None else to_content(result)
            report.calls.append(ToolCall(str(tool), to_arguments(arguments), returned, bool(is_error)))
        if finding is not None:
            report.attributes[names.FINDING] = finding
        numbers = {names.ERROR_SIGNAL: error_signal, names.SCORE: score, names.CONFIDENCE: confidence}
        for key, value in numbers.items():
            if value is not None:
                number = to_number(value)
                self._span.set_attributes({key: float("nan") if number is None else number})
        usage = {
            genai.INPUT_TOKENS: input_tokens,
            genai.OUTPUT_TOKENS: output_tokens,
            genai.CACHED_TOKENS: cached_tokens,
            genai.COST: cost_usd,
        }
        for key, used in usage.items():
            if (amount := to_number(used)) is not None:
                total = report.attributes.get(key, 0) + amount
                self._span.set_attributes({key: total if key == genai.COST else int(total)})
        self._span.set_attributes(
            {
                names.OUTPUT_REF: output_ref,
                names.PROGRESS: None if progress is None else bool(progress),
                names.TURN: turn,
                names.WORKER: worker,
                genai.MODEL: model,
            }
        )
        if any(used is not None for used in usage.values()):
            self._add_to_model(*map(to_number, usage.values()))

    def _add_to_model(self, used: float | None, made: float | None, cached: float | None, cost: float | None) -> None:
        """An attempt may call several models, each at its own price. Usage from before any was named is the first's."""
        report = self._span.report
        model = to_label(report.attributes.get(genai.MODEL))
        before = report.usage_by_model.pop(model, None) or report.usage_by_model.pop(None, Usage())
        report.usage_by_model[model] = before.plus(make_usage(used, made, cached, cost_usd=cost) or Usage())
