"""Every rule that reads words for their meaning.

These only settle what the structure of a run leaves open. Where none matches, as in most languages, a loop is still
found, though often some steps later.
"""

from __future__ import annotations

import re
from enum import Enum, auto
from functools import lru_cache

from .steps import Outcome

_SHORT_RESULT = 300

INCIDENTAL_ARGUMENTS = frozenset(
    ("description", "explanation", "reason", "reasoning", "rationale", "justification", "why", "purpose", "thought")
) | frozenset(("intent", "timeout", "timeout_ms", "nonce", "request_id", "idempotency_key", "attempt"))
"""Arguments that do not change what a call asks for, unless it is a call that writes."""

names_a_page = re.compile(r"""["'](?:page|offset|cursor|start|skip)\w{0,12}["']""", re.IGNORECASE).search
is_a_write_statement = re.compile(r"^\s*(?:insert|update|delete|create|alter|drop|mutation)\b", re.I | re.M).search
says_still_running = re.compile(r"\bstill\b|running|pending|in.progress|queued|not ready|keep waiting", re.I).search
mentions_trouble = re.compile(
    r"""(?:traceback|error|exception|fail)
        (?<!\b0\ fail)(?<!\b0\ error)(?<!no\ error)(?<!without\ error)   # none of it
        (?!\w{0,4}\W{1,3}(?:0|false|null|none|\[\]))
        (?!\w{0,4}[._/][a-z])                                            # part of a name""",
    re.VERBOSE,
).search
labels_an_id = re.compile(r"(?:(?:\b|_|\bp|\bpg)id|nonce|seed|\bport)\W{1,5}$", re.IGNORECASE).search
labels_a_cost = re.compile(
    r"(?:took|elapsed|duration|latency|uptime|time|tokens|_ms|_at|\bts)\w{0,8}\W{1,5}$", re.IGNORECASE
).search
labels_a_counter = re.compile(r"(?:rev|version|seq|attempt|retr|cursor|etag|poll)\w{0,12}\W{1,5}$", re.I).search
counts_work = re.compile(r"byte|\b[kmg]i?b\b|rows|records|files|items|done|processed|complete|passed", re.I).search


class ToolKind(Enum):
    """What a tool's name suggests that it does."""

    NOTES = auto()
    """It keeps the agent's own thoughts or plans, or passes the turn on."""
    WAITS = auto()
    WRITES = auto()
    SEARCHES = auto()
    READS = auto()
    UNKNOWN = auto()


_TOOL_NAMES = {
    ToolKind.NOTES: re.compile(
        r"think|thought|todo|to_do|scratchpad|reflect|^notes?$|"
        r"hand ?o(?:ff|ver)|transfer to \w+ agent|\bplan(?:ning|ner)?\b"
    ),
    ToolKind.WAITS: re.compile(r"\b(?:a?wait|sleep|poll|watch|status|progress)"),
    ToolKind.WRITES: re.compile(
        r"\b(?:write|edit|replace|patch|insert|append|create|add|update|set|put|post|send|save|delete|remove|move"
        r"|copy|rename|upload|mark|click|tap|type|press|key|fill|input|drag)\b"
    ),
    ToolKind.SEARCHES: re.compile(r"search|find|grep|glob|query|sql|lookup|retriev"),
    ToolKind.READS: re.compile(r"\b(?:read|get|list|fetch|view|extract|browse|open|navigate|visit|scrape)"),
}
_NAME_BREAK = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")


@lru_cache(maxsize=256)
def tool_kind(name: str) -> ToolKind:
    spaced = _NAME_BREAK.sub(" ", name[:100]).lower()
    kinds = [kind for kind, pattern in _TOOL_NAMES.items() if pattern.search(spaced)]
    if ToolKind.WAITS in kinds and ToolKind.WRITES in kinds:  # update_status
        return ToolKind.WRITES
    if ToolKind.NOTES in kinds and kinds[-1] in (ToolKind.SEARCHES, ToolKind.READS):  # get_plan
        return kinds[-1]
    return kinds[0] if kinds else ToolKind.UNKNOWN


_LOOKS_FAILED = re.compile(
    r"""\W{0,3}(?:\w{0,30}(?:error|exception)["']?\ ?:(?!\ ?(?:null|false|""|none|0\b))
    |error\b(?!["'])|traceback\ \(|fatal\b|failed\b|(?:ok|success)["']:\ ?false)""",
    re.VERBOSE,
)
_EXCEPTION = re.compile(r"(?:\n|\\n)[\w.]*Error: ")
_TRANSIENT = re.compile(
    r"\b(?:429|502|503|504|529)\b|rate.?limit|too many requests|timed? ?out|temporar|unavailable|overloaded"
    r"|try again later|connection (?:reset|refused|error)"
)
_SILENCE = frozenset({"", '""', "none", "null", "{}"})
_SEARCH_COMMAND = re.compile(r"(?:git )?(?:find|grep|rg|diff|cmp) ")
_EMPTY_LIST = re.compile(r'"?[\[(] ?[\])]"?$|\{[^\[]*\[\][^\[]*$')
_NOTHING = re.compile(
    r"""n(?:(?<!\wn)o\ (?:\w+\ ){0,2}(?:results?|match\w*|hits?|records?|rows|documents?|found)\b
          | ot\ ?found | othing\ (?:\w+\ )?(?:found|match) | (?:ot|'t|able\ to)\ (?:find|match|exist) | o\ such)
      | 0(?<![\d.,]0)\ (?:\w+\ )?(?:results?|match\w*|hits?|records?|documents?)\b
      | 4(?<![\w.]4)04\b""",
    re.VERBOSE,
)
# What grep, diff and test give for "no": the exit code 1, and a few words about that.
_BARE_EXIT_CODE = re.compile(r"\W*(?:[^\W\d]+\W+){0,5}1\W*(?:[^\W\d]+\W+){0,3}$")


def outcome_of(result: str, request: str, kind: ToolKind, *, is_error: bool) -> Outcome:
    start = result[:_SHORT_RESULT].strip().lower()
    failed = is_error or _LOOKS_FAILED.match(start) is not None or _ends_in_an_exception(result)
    if len(result) <= _SHORT_RESULT:
        # A command that complains names itself first.
        failed = failed or (" " in request and start.startswith(f"{request.partition(' ')[0]}: "))
        if failed and _TRANSIENT.search(start):
            return Outcome.TRANSIENT
        if start in _SILENCE:
            is_search = kind is ToolKind.SEARCHES and not is_a_write_statement(request)
            # Silence from a search means no match; from most other tools it means success.
            if failed or is_search or _SEARCH_COMMAND.match(request):
                return Outcome.NOTHING
        elif _NOTHING.search(start) or (_answers_no(start, request) if failed else _is_empty_list(start, kind)):
            return Outcome.NOTHING
    return Outcome.FAILED if failed else Outcome.OK


def _ends_in_an_exception(result: str) -> bool:
    end = result[-_SHORT_RESULT:]
    return "Error: " in end and _EXCEPTION.search(end) is not None


def _answers_no(result: str, request: str) -> bool:
    """grep and diff fail in order to say no. When something is really wrong, they name themselves."""
    is_an_answer = _SEARCH_COMMAND.match(request) and not result.startswith(request[:2])
    return bool(is_an_answer or _BARE_EXIT_CODE.match(result))


def _is_empty_list(result: str, kind: ToolKind) -> bool:
    is_read = not result.startswith("{") or kind in (ToolKind.SEARCHES, ToolKind.READS)
    return is_read and _EMPTY_LIST.match(result) is not None
