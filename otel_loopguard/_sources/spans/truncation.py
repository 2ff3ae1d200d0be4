"""Notices text that the SDK's value length limit has cut, which leaves no mark on the span."""

import json

from opentelemetry.sdk.trace import SpanLimits

from ..values import MAX_PARSED, Attributes
from . import blind_spots
from .reading import Reading

_FIRST_LINE = 100
_DECODER = json.JSONDecoder()


class LengthLimit:
    """The limit from the environment or, when it was set in code, from JSON that ends too soon."""

    def __init__(self) -> None:
        self._configured = SpanLimits().max_span_attribute_length
        self._learnt: int | None = None

    def forget_cut_text(self, reading: Reading) -> None:
        """Make cut text unknown, since different texts can be cut to the same one."""
        for call in reading.tools:
            arguments, result = call.arguments or "", call.result or ""
            looks_cut = len(arguments) == len(result) or (arguments.startswith('{"') and not arguments.endswith("}"))
            # Unfinished arguments that the tool refused are the model's own doing.
            if self._learnt or (looks_cut and not call.is_error and "error" not in result[:_FIRST_LINE].lower()):
                self.learn(reading.attributes)
            for limit in (self._configured, self._learnt):
                if limit and limit in (len(arguments), len(result)):
                    call.arguments = None if len(arguments) == limit else call.arguments
                    call.result = None if len(result) == limit else call.result
                    reading.blind_spots += (blind_spots.CONTENT_CUT,)

    def learn(self, attributes: Attributes) -> None:
        longest = max([value for value in attributes.values() if type(value) is str], key=len, default="")
        if self._learnt is not None and len(longest) > self._learnt:
            self._learnt = None
        if _is_unfinished_json(longest):
            self._learnt = len(longest)


def _is_unfinished_json(text: str) -> bool:
    if len(text) > MAX_PARSED or not text.startswith(('{"', '[{"')) or text.endswith(("}", "]")):
        return False
    try:
        _DECODER.raw_decode(text)
    except (ValueError, RecursionError):
        return True
    return False
