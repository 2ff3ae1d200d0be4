"""Writes the current policy file again, with other settings. The user's comments and layout stay."""

import re
import textwrap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit
from tomlkit.items import InlineTable, SingleKey

from ..._guard.policy_file import FORMAT_VERSION, load_policy
from ..._system.encodings import decode
from ..._system.files import replace_file

Table = dict[str, Any]

_FIRST_WORDS = "Written by `loopguard tune`"
_EARLIER_NOTES = re.compile(rf"^# {_FIRST_WORDS}.*\n(#.*\n)*\n*", re.MULTILINE)
_COMMENT_WIDTH = 110


class TunedPolicy(NamedTuple):
    settings: Table
    """The whole content of the file."""
    method: str
    notes: Sequence[str]


def read_text(path: Path) -> str:
    """Of a file that has loaded as a policy."""
    return decode(path.read_bytes()).replace("\r\n", "\n")


def policy_text(current: str, tuned: TunedPolicy) -> str:
    """`current` changed to hold the settings, under a comment that takes the place of an earlier tuning's."""
    settings = {"version": FORMAT_VERSION, **tuned.settings}
    body = with_settings(_EARLIER_NOTES.sub("", current), settings)
    opening = f"{_FIRST_WORDS}, {tuned.method}. To use it, set LOOPGUARD_POLICY to this file's path."
    paragraphs = ("".join(each if each.isprintable() else "?" for each in note) for note in (opening, *tuned.notes))
    comments = (textwrap.fill(each, _COMMENT_WIDTH, initial_indent="# ", subsequent_indent="# ") for each in paragraphs)
    return "\n#\n".join(comments) + "\n\n" + body.strip("\n") + "\n"


def with_settings(text: str, settings: Table) -> str:
    """The TOML changed to hold just these, with its comments and layout kept."""
    _update(document := tomlkit.parse(text), settings)
    if not _holds(document.as_string(), settings):  # tomlkit misplaces additions to some layouts of dotted keys
        _update(document := tomlkit.document(), settings)
    return document.as_string()


def write_policy(path: Path, text: str, load: Callable[[Path], object] = load_policy) -> None:
    """All or nothing, and only what loads. Raises `OSError` or `PolicyError`."""
    if path.exists() and not path.is_file():
        path.write_text(text, encoding="utf-8")  # a pipe or a device, which must not be replaced
    else:
        replace_file(path, text, mode=0o666, check=load)


def _update(table: MutableMapping[Any, Any], wanted: Mapping[str, Any]) -> None:
    for key in [key for key in table if key not in wanted]:
        del table[key]
    for key, value in wanted.items():
        if key not in table:
            table[_key(key)] = _item(value, is_inline=isinstance(table, InlineTable))
        elif isinstance(value, Mapping):
            _update(table[key], value)
        elif table[key] != value:
            table[key] = value


def _item(value: object, *, is_inline: bool) -> object:
    if not isinstance(value, Mapping):
        return value
    holds_only_tables = bool(value) and all(isinstance(each, Mapping) for each in value.values())
    table = tomlkit.inline_table() if is_inline else tomlkit.table(holds_only_tables)
    _update(table, value)
    return table


def _key(name: str) -> SingleKey | str:
    """tomlkit writes the escape character as TOML 1.1 does, which Python's own reader refuses."""
    if "\x1b" not in name:
        return name
    escaped = "".join(f"\\U{ord(character):08x}" for character in name)
    return SingleKey(name, original=f'"{escaped}"')


def _holds(text: str, settings: Table) -> bool:
    try:
        return bool(tomlkit.parse(text).unwrap() == settings)
    except ValueError:
        return False
