"""Picks the call that shows what a loop kept doing."""

import re
from collections import Counter
from collections.abc import Sequence

from .decision import Excerpt, Finding
from .steps import Step

_LENGTH = 200
_BLANKS_AND_CONTROLS = re.compile(r"(?:\x1b\[[\d;]*m|[\s\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff])+")

running_tests: list[object] = []
"""While it has any, text is kept under every policy, since a test that fails shows an excerpt."""


def excerpt_of(finding: Finding | None, steps: Sequence[Step]) -> Excerpt | None:
    """The most frequent call in the steps that the finding names. Of equals, the latest."""
    named = finding._steps() if finding and steps else ()
    calls = [call for step in steps if step.number in named for call in step.calls if call.arguments is not None]
    if not calls:
        return None
    times = Counter((call.call_key, call.result_key) for call in calls)
    call = max(reversed(calls), key=lambda each: times[each.call_key, each.result_key])
    return Excerpt(tool=call.name, arguments=_shortened(call.arguments), result=_shortened(call.result))


def _shortened(text: str | None) -> str:
    """One line that is safe to print. It keeps both ends, because an error is often at the end."""
    line = _BLANKS_AND_CONTROLS.sub(" ", text or "").strip()
    return line if len(line) <= _LENGTH else f"{line[: _LENGTH // 2 - 3]} ... {line[2 - _LENGTH // 2 :]}"
