"""What makes two limited calls the same, and whether one that failed may have run all the same."""

import dataclasses
import json
import re
from collections.abc import Collection, Mapping, Set
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from typing import Any

from .._core.arguments import parse_structure
from .._core.fingerprints import fingerprint_call
from .._core.loops.claims import CallOutcome, LimitedCall
from .._core.policy import Policy
from .._core.steps import ToolCall
from .._core.text import stable_key
from .values import to_arguments

_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+][0-9]{1,3})?")
_UNKNOWN_OUTCOME = re.compile(
    r"timed?[ _-]?out|cancell?ed.?error|(?:call|request|task|tool|operation|execution)\w* (?:was )?cancell?ed"
    r"|deadline|disconnected|connection.?(?:reset|aborted|lost)|broken.?pipe"
    r"|ReadError|RemoteProtocolError|KeyboardInterrupt|bad gateway",
    re.IGNORECASE,
)
_PAUSE = re.compile("GraphInterrupt|InterruptException|ApprovalRequired")
_EXAMINED_FAILURE = 4000
_EXAMINED_CAUSES = 8


def limits_calls(policy: Policy) -> bool:
    return any(tool.max_identical_calls for tool in policy.tools.values())


def limited_call(tool: str, arguments: object, policy: Policy, schema: Any = None) -> LimitedCall:
    """`schema` is the tool's JSON Schema, which has its defaults. Arguments that cannot be told apart are the same."""
    arguments = {} if arguments is None else arguments
    ignored = policy.tools[tool].ignore_arguments if tool in policy.tools else ()
    try:
        text = json.dumps(_as_received(_plain(arguments, ignored), schema, schema), sort_keys=True)
    except RecursionError:
        text = ""
    as_written = fingerprint_call(ToolCall(tool, to_arguments(arguments)), policy).call_key
    return LimitedCall(stable_key(f"{tool}\n{text}"), as_written)


def outcome_of_failure(failure: object) -> CallOutcome:
    """From an exception, or from what was said of it. After a time-out or a cancellation, the call may have run.

    The exceptions for those often have no text, so none at all is no clear failure either.
    """
    if isinstance(failure, BaseException):
        if not isinstance(failure, Exception):
            return "unknown"
        if _PAUSE.search(type(failure).__name__):
            return "failed"
        causes: list[BaseException] = [failure]
        while len(causes) < _EXAMINED_CAUSES and (cause := causes[-1].__cause__ or causes[-1].__context__):
            causes.append(cause)
        failure = " ".join(f"{type(each).__mro__} {each}"[:500] for each in causes)
    return "unknown" if not failure or _UNKNOWN_OUTCOME.search(str(failure)[:_EXAMINED_FAILURE]) else "failed"


def _plain(value: Any, ignored: Collection[str]) -> Any:
    """As JSON in which every value is text, since frameworks convert between 7, 7.0 and "7"."""
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, TypeError, SyntaxError, MemoryError):
            value = parse_structure(value.strip())
    if value is None or isinstance(value, str | int | float | Decimal):
        return _scalar(value)
    if isinstance(value, Set):
        return sorted((_plain(each, ignored) for each in value), key=repr)
    if isinstance(value, list | tuple):
        return [_plain(each, ignored) for each in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(each, ignored) for key, each in value.items() if key not in ignored}
    return _plain(_contents(value), ignored)


def _scalar(value: object) -> str | None:
    if value is None:
        return None
    text = value if isinstance(value, str) else str(value)
    if _NUMBER.fullmatch(text):
        text = f"{Decimal(text):f}"  # a small float is written with an exponent
        return text.rstrip("0").removesuffix(".") if "." in text else text
    return text.lower() if text in ("True", "False") else text


def _contents(value: Any) -> object:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(type(value), "model_fields"):
        return dict(value)
    # The text of a secret, and that of a long array, leave out what tells one from another.
    for method in ("get_secret_value", "tolist", "isoformat"):
        if hasattr(value, method):
            return getattr(value, method)()
    kind: Any = type(value)
    has_text = kind.__repr__ is not object.__repr__
    return str(value) if has_text else getattr(value, "__dict__", kind.__name__)


def _as_received(value: Any, schema: Any, root: Any) -> Any:
    """Without the arguments that only spell out a default, and those that the tool does not take."""
    schema = _resolved(schema, root)
    if isinstance(value, list):
        return [_as_received(each, schema.get("items"), root) for each in value]
    if not isinstance(value, dict):
        return value
    known = schema.get("properties") or {}
    takes_any = not known or schema.get("additionalProperties")
    return {
        name: _as_received(each, known.get(name), root)
        for name, each in value.items()
        if (takes_any or name in known) and each != _default(known.get(name))
    }


def _default(schema: Any) -> Any:
    return _plain(schema.get("default"), ()) if isinstance(schema, Mapping) else None


def _resolved(schema: Any, root: Any) -> Mapping[str, Any]:
    if not isinstance(schema, Mapping):
        return {}
    if reference := schema.get("$ref"):
        return _resolved(root.get("$defs", {}).get(reference.rpartition("/")[2]), root)
    choices = [each for each in schema.get("anyOf", ()) if each != {"type": "null"}]
    return _resolved(choices[0], root) if len(choices) == 1 else schema
