"""Every rule that reads English words for their meaning. Where none matches, most loops are still found."""

import re
from enum import IntEnum, auto
from functools import lru_cache

from .steps import Outcome

_SHORT_RESULT = 300

INCIDENTAL_ARGUMENTS = frozenset(
    ("description", "explanation", "reason", "reasoning", "rationale", "justification", "why", "purpose", "thought")
) | frozenset(("intent", "timeout", "timeout_ms", "nonce", "request_id", "idempotency_key", "attempt"))
"""Arguments that do not change what a call asks for, unless it is a call that writes."""

says_still_running = re.compile(r"\bstill\b|running|pending|in.progress|queued|not ready|keep waiting").search
progress_figures = re.compile(
    r"\d[\d.,]{0,15}(?: ?(?:%|bytes|rows|records|files)|(?: ?/ ?| [^\W\d]{2,3} |[^\x00-\x7f]{1,4})\d+)"
    r"|(?<![a-z])(?:total|percent|progress|bytes|rows|done|processed)\w{0,12}\W{1,4}\d[\d.,]*"
).findall
asks_to_go_on = re.compile(r"continu|go on|keep going|proceed|resume|继续|続け", re.IGNORECASE).search
names_a_click = re.compile(r"^(?:\w+_)?(?:click|tap|scroll|swipe)$", re.MULTILINE).search
named_file = re.compile(r'"(?:file_?)?(?:path|name)": "[^"]+"', re.IGNORECASE).search


class ToolKind(IntEnum):
    """What a tool's name suggests that it does."""

    PAUSES = auto()
    THINKS = auto()
    OVERWRITES = auto()
    WRITES = auto()
    NAVIGATES = auto()
    POLLS = auto()
    SEARCHES = auto()
    UNKNOWN = auto()


_TOOL_NAMES = {
    ToolKind.PAUSES: re.compile(r"\b(?:a?wait|sleep|pause|delay)"),
    ToolKind.THINKS: re.compile(r"^(?:think|reflect|scratchpad)$|thinking$"),
    ToolKind.OVERWRITES: re.compile(r"^write$|\b(?:write|save|create)(?: to)? file\b|\bfile write\b|overwrite"),
    ToolKind.WRITES: re.compile(
        r"\b(?:write|edit|replace|patch|insert|append|create|add|update|set|put|post|send|save|delete|remove|move"
        r"|copy|rename|upload|mark|type|fill|input|drag)\b"
    ),
    ToolKind.NAVIGATES: re.compile(r"\b(?:click|tap|press|key|scroll|swipe|navigate)\b"),
    ToolKind.POLLS: re.compile(r"\b(?:poll|watch|status|progress)"),
    ToolKind.SEARCHES: re.compile(r"search|find|grep|glob|retriev"),
}
_NAME_BREAK = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")


@lru_cache(maxsize=256)
def tool_kind(name: str) -> ToolKind:
    spaced = _NAME_BREAK.sub(" ", name[:100]).lower()
    return next((kind for kind, pattern in _TOOL_NAMES.items() if pattern.search(spaced)), ToolKind.UNKNOWN)


_LOOKS_FAILED = re.compile(
    r"""\W{0,3}(?:\w{0,30}(?:error|exception)["']?\ ?:(?!\ ?(?:null|false|""|none|0\b))
    |error\b(?!["'])|traceback\ \(|fatal\b|failed\b|(?:ok|success)["']:\ ?false|status["']:\ ?["'](?:error|fail))""",
    re.VERBOSE,
)
_TRANSIENT = re.compile(
    r"\b(?:429|502|503|504|529)\b|rate.?limit|too many requests|timed? ?out|temporar|unavailable|overloaded"
    r"|try again later|connection (?:reset|refused|error)"
)
_NOTHING = re.compile(
    r"""n(?:(?<!\wn)o\ (?:\w+\ ){0,2}(?:results?|match\w*|hits?|records?|rows|documents?|found)\b
          | ot\ ?found | othing\ (?:\w+\ )?(?:found|match) | (?:ot|'t|able\ to)\ (?:find|match|exist) | o\ such)
      | 0(?<![\d.,]0)\ (?:\w+\ )?(?:results?|match\w*|hits?|records?|documents?)\b
      | 4(?<![\w.]4)04\b""",
    re.VERBOSE,
)
_EMPTY_LIST = re.compile(r'"?[\[(] ?[\])]"?$|\{[^\[]*\[\][^\[]*$')
# What grep, diff and test give for "no": nothing, or the exit code 1 and a few words about that.
_BARE_EXIT_CODE = re.compile(r"\W*(?:(?:[^\W\d]+\W+){0,5}1\W*(?:[^\W\d]+\W+){0,3})?$")


def outcome_of(result: str, kind: ToolKind, *, is_error: bool) -> Outcome:
    start = result[:_SHORT_RESULT].strip().lower()
    failed = is_error or _LOOKS_FAILED.match(start)
    if len(result) <= _SHORT_RESULT:
        if failed and _TRANSIENT.search(start):
            return Outcome.TRANSIENT
        if _NOTHING.search(start) or (_BARE_EXIT_CODE if failed else _EMPTY_LIST).match(start):
            return Outcome.NOTHING
        if not start and kind is ToolKind.SEARCHES:
            return Outcome.NOTHING
    return Outcome.FAILED if failed else Outcome.OK
