"""Reads a loop.toml, and checks the type of each key. Whether the loop is complete is for `rules` to say."""

# `_key` returns a dataclass field, which ruff takes for a shared default.
# ruff: noqa: RUF009
from __future__ import annotations

import math
import os
import re
import reprlib
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from .._engine import checks
from .._toml import TomlError, read_toml
from .arguments import Command, runs_prompt_as_code

HANDBACK_CONDITIONS = ("budget-exceeded", "goal-reached", "needs-human", "no-progress", "verify-failed-twice")

_SHELL_OPERATORS = frozenset({"&&", "||", "|", ">", ">>", "<", "2>&1"})
_NOT_SEARCHED = frozenset({".git", ".tox", ".venv", "node_modules", "site-packages"})
# Keys of the format that nothing here acts on.
_DESCRIPTIVE = ("description", "verify.require")
_LARGEST = 10**15


class LoopError(Exception):
    """The loop cannot be read or run. The message gives the cause and the cure."""


def _shown(value: object) -> str:
    try:
        return reprlib.repr(value)
    except ValueError:
        return "a number of thousands of digits"


_any_text = checks.instance_of(str, "text in quotes")
_any_texts = checks.texts('a list of texts, such as ["a", "b"]')
_above_zero = checks.number("a number above 0, without quotes", least=math.ulp(0))
_at_least_one = checks.whole_number("a whole number of at least 1, without quotes", least=1, takes_floats=True)


def _text(value: object) -> str:
    text = _any_text(value)
    if "\0" in text:
        raise LoopError("must not hold a NUL character")
    return text.strip()


def _choice(value: object) -> str:
    return _text(value).lower()


def _texts(value: object) -> tuple[str, ...]:
    return tuple(filter(None, map(_text, _any_texts(value))))


def _choices(value: object) -> tuple[str, ...]:
    return tuple(each.lower() for each in _texts(value))


def _events(value: object) -> tuple[str, ...]:
    return _texts([value] if isinstance(value, str) else value)


def _flag_or_count(value: object) -> bool:
    return value > 1 if type(value) is int else checks.flag(value)


def _amount(value: Any, check: checks.Check[float] = _above_zero) -> Any:
    if isinstance(value, int | float) and value > _LARGEST:
        raise LoopError("is too large to be a limit. Lower it, or leave it out")
    check(value)
    return value


def _count(value: object) -> int:
    if isinstance(value, float) and 0 < value <= _LARGEST and not value.is_integer():
        raise checks.WrongValueError("a whole number")
    return int(_amount(value, _at_least_one))


def _pattern(value: object) -> re.Pattern[str] | None:
    if not _text(value):
        return None
    try:
        return re.compile(str(value), re.MULTILINE)
    except (re.error, OverflowError, RecursionError) as error:
        raise LoopError(f"is not a regular expression: {error}") from None


def _command(value: object) -> Command:
    try:
        words = tuple(shlex.split(_text(value)))
    except ValueError as error:
        raise LoopError(f"cannot be split into words: {str(error).lower()}") from None
    if runs_prompt_as_code(words):
        raise LoopError(
            "has {prompt} inside a script, which would run the prompt as code. Leave it out to use standard input, "
            """use {prompt_file}, or pass an argument: sh -c 'agent "$1"' sh {prompt}"""
        )
    return words if words and words[0] else ()


def _key(name: str, read: checks.Check[object], default: object = None) -> Any:
    return field(default=default, metadata={"key": name, "read": read})


@dataclass(frozen=True, kw_only=True)
class LoopFile:
    """One field a key. What the file leaves out is empty, false or None."""

    path: Path
    tables: frozenset[str]
    warnings: tuple[str, ...]

    name: str = _key("name", _text)
    goal: str = _key("goal", _text, "")
    workdir: str = _key("workdir", _text, "")
    trigger: str = _key("trigger.type", _choice, "")
    cron: str = _key("trigger.cron", _text, "")
    until: str = _key("trigger.until", _text, "")
    trigger_event: tuple[str, ...] = _key("trigger.event", _events, ())
    trigger_source: tuple[str, ...] = _key("trigger.source", _events, ())
    trigger_on: tuple[str, ...] = _key("trigger.on", _events, ())
    trigger_iterations: int | None = _key("trigger.max_iterations", _count)
    isolation: str = _key("isolation.mode", _choice, "")
    skills: tuple[str, ...] = _key("skills.files", _texts, ())
    learn: Command = _key("learn.command", _command, ())
    act: Command = _key("act.command", _command, ())
    prompt_file: str = _key("act.prompt_file", _text, "")
    is_parallel: bool = _key("act.parallel", _flag_or_count, False)
    reports_usage: bool = _key("act.reports_usage", checks.flag, False)
    verify: Command = _key("verify.command", _command, ())
    review: Command = _key("verify.reviewer_command", _command, ())
    error_pattern: re.Pattern[str] | None = _key("verify.error_pattern", _pattern)
    junit_file: str = _key("verify.junit_file", _text, "")
    patience: int | None = _key("verify.patience", _count)
    evaluate: Command = _key("eval.command", _command, ())
    ledger: str = _key("memory.file", _text, "")
    trace_file: str = _key("memory.trace_file", _text, "")
    budget_iterations: int | None = _key("budget.max_iterations", _count)
    max_seconds: float | None = _key("budget.max_seconds", _amount)
    max_tokens: int | None = _key("budget.max_tokens", _count)
    max_cost_usd: float | None = _key("budget.max_cost_usd", _amount)
    markers: tuple[str, ...] = _key("progress.markers", _texts, ())
    needs_progress_first: bool = _key("progress.require_before_handback", checks.flag, False)
    needs_eval_progress: bool = _key("progress.require_eval_progress", checks.flag, False)
    no_progress_limit: int | None = _key("progress.no_progress_limit", _count)
    fallback: Command = _key("progress.fallback_command", _command, ())
    stops_after_fallback: bool = _key("progress.stop_after_fallback_no_progress", checks.flag, False)
    owner: str = _key("handback.owner", _text, "")
    handback_on: tuple[str, ...] = _key("handback.on", _choices, ())
    notify: Command = _key("handback.notify", _command, ())

    @property
    def folder(self) -> Path:
        """The file's paths start here."""
        return self.path.parent.resolve()

    @property
    def work_folder(self) -> Path:
        """Where the commands run, unless in a worktree."""
        return Path(os.path.realpath(self.folder / self.workdir))

    @property
    def slug(self) -> str:
        """The name, fit for a branch or a comment."""
        return slug_of(self.name, default="loop")

    @property
    def max_iterations(self) -> int | None:
        return min(filter(None, (self.trigger_iterations, self.budget_iterations)), default=None)

    @property
    def counts_errors(self) -> bool:
        """Whether verify says how wrong the work is, and not only that it is."""
        return bool(self.error_pattern or self.junit_file)

    @property
    def hands_back_without_progress(self) -> bool:
        is_final = self.stops_after_fallback or not self.fallback
        return bool(self.no_progress_limit) and is_final and "no-progress" in self.handback_on

    @property
    def commands(self) -> dict[str, Command]:
        """Those that the file has, by key."""
        given = {key: getattr(self, each.name) for key, each in _FIELDS.items() if each.metadata["read"] is _command}
        return {key: command for key, command in given.items() if command}


_FIELDS = {each.metadata["key"]: each for each in fields(LoopFile) if each.metadata}
_TABLES = frozenset(key.partition(".")[0] for key in _FIELDS if "." in key)


def slug_of(name: str, *, default: str) -> str:
    return re.sub(r"[^\w-]+", "-", name)[:50].strip("-") or default


def read_loop(path: Path) -> LoopFile:
    try:
        document = read_toml(path)
        values, warnings = _read_keys(_flatten(document))
    except (TomlError, LoopError) as error:
        raise LoopError(f"{path}: {error}") from None
    if not values.get("name"):
        values["name"] = path.name.removesuffix("loop.toml").removesuffix(".toml").strip(".") or (
            path.parent.resolve().name or "loop"
        )
    loop = LoopFile(path=path, tables=_TABLES.intersection(document), warnings=tuple(warnings), **values)
    if loop.error_pattern and loop.junit_file:
        raise LoopError(f"{path}: verify.error_pattern and verify.junit_file are two error signals. Keep one")
    if loop.counts_errors and not (loop.verify or loop.review):
        raise LoopError(f"{path}: an error signal needs a verify.command to come from")
    return loop


def find_loops(path: Path) -> list[Path]:
    """The file itself, or every loop.toml and *.loop.toml under a folder."""
    if not os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises for some paths, and read_loop says it better
        return [path]
    found = []
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = set(subfolders) - _NOT_SEARCHED
        found += [Path(folder, name) for name in names if name == "loop.toml" or name.endswith(".loop.toml")]
    if not found:
        raise LoopError(f"{path} holds no loop.toml or *.loop.toml. Make one with `loopguard init NAME`")
    return sorted(found)


def read_only_loop(path: Path) -> LoopFile:
    first, *others = find_loops(path)
    if others:
        raise LoopError(f"{path} holds {len(others) + 1} loops. Name one, such as {first}")
    return read_loop(first)


def _flatten(document: Mapping[str, Any]) -> dict[str, Any]:
    flat = {}
    for name, value in document.items():
        if name not in _TABLES:
            flat[name] = value
        else:
            flat.update({f"{name}.{key}": each for key, each in _read(name, value, checks.table(name)).items()})
    return flat


def _read_keys(flat: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    values, warnings = {}, []
    for key, value in flat.items():
        if key not in _FIELDS:
            if key not in _DESCRIPTIVE:
                warnings.append(f"unknown key {key} is ignored.{_suggestion(key, {*_FIELDS, *_TABLES})}")
            continue
        known = _FIELDS[key]
        read = values[known.name] = _read(key, value, known.metadata["read"])
        if known.metadata["read"] is _command and (operators := _SHELL_OPERATORS.intersection(read)):
            warnings.append(f"{key} runs without a shell, so {min(operators)} is only an argument. Use sh -c '...'")
    warnings += [
        f"handback.on has the unknown condition {each!r}, which is ignored.{_suggestion(each, HANDBACK_CONDITIONS)}"
        for each in values.get("handback_on", ())
        if each not in HANDBACK_CONDITIONS
    ]
    return values, warnings


def _read(key: str, value: object, check: checks.Check[Any]) -> Any:
    try:
        return check(value)
    except checks.WrongValueError as wanted:
        raise LoopError(f"{key} must be {wanted}, not {_shown(value)}") from None
    except LoopError as error:
        raise LoopError(f"{key} {error}") from None


def _suggestion(word: str, known: Collection[str]) -> str:
    # A key in the wrong table is likelier than a slip of the pen.
    moved = sorted(each for each in known if each.rpartition(".")[2] == word.rpartition(".")[2])
    close = moved[0] if moved else checks.closest(word, known, cutoff=0.75)
    return f" Did you mean {close}?" if close else ""
