"""Tells a stopped run's reply from a model's answer."""

import re
from collections.abc import Mapping

from ..._core.decision import ADVICE_PREFIX, Action, Decision
from ..._sources.messages.parsing import read_messages
from .._verdict import METADATA_KEY, stop_in

_CLOSING = re.compile(rf"^{re.escape(ADVICE_PREFIX)}Stopped \(([^)]+)\)\. (.*)\Z", re.MULTILINE)


def stop_decision(reply: object) -> Decision | None:
    """The stop that ended a run, or None if the model answered of its own accord.

    It takes the last reply of a wrapped client, or the stream that it came in, or a reply from the LiteLLM guardrail.
    """
    if exchange := getattr(getattr(reply, "response", None), "extensions", {}).get(METADATA_KEY):
        return exchange.stop  # type: ignore[no-any-return]
    fields = reply.model_dump(warnings=False) if hasattr(reply, "model_dump") else reply
    if not isinstance(fields, Mapping):
        raise TypeError(f"stop_decision() takes a model's reply or its stream, not a {type(reply).__name__}")
    if stop := stop_in(fields, fields.get("response"), fields.get("message")):
        return stop
    # LiteLLM lets a guardrail give nothing but the text.
    messages = read_messages(fields.get("output") or fields)
    closing = _CLOSING.search(messages[-1].text) if messages else None
    return Decision(action=Action.STOP, reason=closing[1], message=closing[2], observed=True) if closing else None
