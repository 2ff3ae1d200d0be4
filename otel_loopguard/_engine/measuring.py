"""Reduces a tool call to the keys that detectors compare."""

from __future__ import annotations

import re
from dataclasses import replace

from .decision import ADVICE_PREFIX
from .masking import long_text_key, mask_volatile
from .outcome import is_an_answer, outcome_of, shows_one_failure
from .policy import Policy
from .steps import Outcome, ToolCall
from .text import MAX_EXAMINED, canonical_arguments, excerpt, stable_key
from .tool_policy import ToolPolicy

_PLAIN_TOOL = ToolPolicy()
_MAX_HASHED = 16_777_216


def measure_call(call: ToolCall, policy: Policy) -> ToolCall:
    """A copy of the call with its keys filled in, and its text cut to what is kept. It never raises."""
    tool = policy.tools.get(call.name, _PLAIN_TOOL)
    arguments, result = call.arguments, call.result
    call = replace(call, arguments=arguments and excerpt(arguments), result=result and excerpt(result))
    if arguments is None or len(arguments) > _MAX_HASHED:
        return call
    call.call_key = stable_key(f"{call.name}\n{canonical_arguments(arguments)}")
    if tool.exempt or result is None or len(result) > _MAX_HASHED:
        return call
    result = result.partition(f"\n\n{ADVICE_PREFIX}")[0]
    call._outcome = outcome_of(call, result)
    failed = call.is_error or call._outcome in (Outcome.FAILED, Outcome.TRANSIENT)
    try:
        call.result_key = _masked_key(result, tool, failed=failed)
    except Exception as error:
        call._fault = error
        return call
    call._key = call.call_key ^ call.result_key
    call._is_answer, call._shows_one_failure = is_an_answer(call, result), shows_one_failure(call, result)
    return call


def _masked_key(result: str, policy: ToolPolicy, *, failed: bool) -> int:
    if policy.normalize is not None:
        return stable_key(policy.normalize(excerpt(result, 16 * MAX_EXAMINED)))
    text = excerpt(result)
    for pattern in policy.ignore:
        text = re.sub(pattern, "", text)
    return long_text_key(result, mask_volatile(text, failed_again=failed))
