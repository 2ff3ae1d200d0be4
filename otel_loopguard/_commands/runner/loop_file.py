"""Reads a loop.toml, and checks the type of each key. Whether the loop is complete is for `rules` to say."""

import os
import re
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, field

from ..._core.checks import InputError, closest
from ..._system.toml import read_toml
from .arguments import Command, runs_prompt_as_code

HANDBACK_CONDITIONS = ("budget-exceeded", "goal-reached", "needs-human", "no-progress", "verify-failed-twice")

_SHELL_OPERATORS = frozenset({"&&", "||", "|", ">", ">>", "<", "2>&1"})
_NOT_SEARCHED = frozenset({".git", ".tox", ".venv", "node_modules", "site-packages"})
# Keys of the format that nothing here acts on.
_DESCRIPTIVE = ("description", "verify.require")
_NOT_KEYS = ("path", "tables", "warnings")
_KEYS_OF_ONE_OR_MANY = ("trigger.event", "trigger.source", "trigger.on")
_KEYS_IN_ANY_CASE = ("trigger.type", "isolation.mode", "handback.on")

_Text = Annotated[str, Meta(pattern=r"^[^\x00]*$")]
_Texts = tuple[_Text, ...]
_Count = Annotated[int, Meta(ge=1, le=10**15)] | None
_Amount = Annotated[float, Meta(gt=0, le=1e15)] | None
_Pattern = re.Pattern[str] | None
_WANTED = {
    _Text: "text in quotes, with no NUL character",
    _Texts: 'a list of texts, such as ["a", "b"]',
    _Count: "a whole number of at least 1 and at most 10^15, without quotes",
    _Amount: "a number above 0 and at most 10^15, without quotes",
    bool: "true or false",
    bool | int: "true or false",
}


class LoopError(InputError):
    """The loop cannot be read or run."""


class LoopFile(msgspec.Struct, frozen=True, kw_only=True):
    """One field a key. What the file leaves out is empty, false or None."""

    path: Path
    tables: frozenset[str]
    warnings: tuple[str, ...]

    name: _Text
    goal: _Text = ""
    workdir: _Text = ""
    trigger: _Text = field(name="trigger.type", default="")
    cron: _Text = field(name="trigger.cron", default="")
    until: _Text = field(name="trigger.until", default="")
    trigger_event: _Texts = field(name="trigger.event", default=())
    trigger_source: _Texts = field(name="trigger.source", default=())
    trigger_on: _Texts = field(name="trigger.on", default=())
    trigger_iterations: _Count = field(name="trigger.max_iterations", default=None)
    isolation: _Text = field(name="isolation.mode", default="")
    skills: _Texts = field(name="skills.files", default=())
    learn: Command = field(name="learn.command", default=())
    act: Command = field(name="act.command", default=())
    prompt_file: _Text = field(name="act.prompt_file", default="")
    parallel: bool | int = field(name="act.parallel", default=False)
    reports_usage: bool = field(name="act.reports_usage", default=False)
    verify: Command = field(name="verify.command", default=())
    review: Command = field(name="verify.reviewer_command", default=())
    error_pattern: _Pattern = field(name="verify.error_pattern", default=None)
    junit_file: _Text = field(name="verify.junit_file", default="")
    patience: _Count = field(name="verify.patience", default=None)
    divergence_patience: _Count = field(name="verify.divergence_patience", default=None)
    evaluate: Command = field(name="eval.command", default=())
    ledger: _Text = field(name="memory.file", default="")
    trace_file: _Text = field(name="memory.trace_file", default="")
    budget_iterations: _Count = field(name="budget.max_iterations", default=None)
    max_seconds: _Amount = field(name="budget.max_seconds", default=None)
    max_tokens: _Count = field(name="budget.max_tokens", default=None)
    max_cost_usd: _Amount = field(name="budget.max_cost_usd", default=None)
    markers: _Texts = field(name="progress.markers", default=())
    needs_progress_first: bool = field(name="progress.require_before_handback", default=False)
    needs_eval_progress: bool = field(name="progress.require_eval_progress", default=False)
    no_progress_limit: _Count = field(name="progress.no_progress_limit", default=None)
    fallback: Command = field(name="progress.fallback_command", default=())
    stops_after_fallback: bool = field(name="progress.stop_after_fallback_no_progress", default=False)
    owner: _Text = field(name="handback.owner", default="")
    handback_on: _Texts = field(name="handback.on", default=())
    notify: Command = field(name="handback.notify", default=())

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
        given = {key: getattr(self, each.name) for key, each in _FIELDS.items() if each.type == Command}
        return {key: command for key, command in given.items() if command}

    def missing(self, *names: str) -> list[str]:
        """Those that name no file. Path.is_file would raise for one that is too long."""
        return [name for name in names if name and not os.path.isfile(self.folder / name)]  # noqa: PTH113


_FIELDS = {each.encode_name: each for each in msgspec.structs.fields(LoopFile) if each.name not in _NOT_KEYS}
_TABLES = frozenset(key.partition(".")[0] for key in _FIELDS if "." in key)


def slug_of(name: str, *, default: str) -> str:
    return re.sub(r"[^\w-]+", "-", name)[:50].strip("-") or default


def read_loop(path: Path) -> LoopFile:
    try:
        document = read_toml(path)
        values, warnings = _read_keys(_flatten(document))
    except InputError as error:
        raise LoopError(f"{path}: {error}") from None
    stem = path.name.removesuffix("loop.toml").removesuffix(".toml").strip(".")
    values["name"] = values.get("name") or stem or path.parent.resolve().name or "loop"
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
        elif isinstance(value, dict):
            flat |= {f"{name}.{key}": each for key, each in value.items()}
        else:
            raise LoopError(f"{name} must be a table, written [{name}]")
    return flat


def _read_keys(flat: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    values, warnings = {}, []
    for key, value in flat.items():
        if known := _FIELDS.get(key):
            read = values[known.name] = _read(key, value, known.type)
            if known.type == Command and (operators := _SHELL_OPERATORS.intersection(read)):
                warnings.append(f"{key} runs without a shell, so {min(operators)} is only an argument. Use sh -c '...'")
        elif key not in _DESCRIPTIVE:
            warnings.append(f"unknown key {key} is ignored.{_suggestion(key, {*_FIELDS, *_TABLES})}")
    warnings += [
        f"handback.on has the unknown condition {each!r}, which is ignored.{_suggestion(each, HANDBACK_CONDITIONS)}"
        for each in values.get("handback_on", ())
        if each not in HANDBACK_CONDITIONS
    ]
    return values, warnings


def _read(key: str, value: Any, kind: Any) -> Any:
    if kind == Command:
        return _command(key, _read(key, value, _Text))
    if kind == _Pattern:
        return _pattern(key, value) if _read(key, value, _Text) else None
    if key in _KEYS_OF_ONE_OR_MANY and isinstance(value, str):
        value = [value]
    if kind == _Count and isinstance(value, float) and value.is_integer():
        value = int(value)  # such as 1e6 tokens
    try:
        return _tidied(key, msgspec.convert(value, kind))
    except msgspec.ValidationError:
        given = "so large a number" if isinstance(value, int) and value > 1e15 else f"{value!r:.60}"
        raise LoopError(f"{key} must be {_WANTED[kind]}, not {given}") from None


def _tidied(key: str, value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(_tidied(key, each) for each in value if each.strip())
    if isinstance(value, str):
        return value.strip().lower() if key in _KEYS_IN_ANY_CASE else value.strip()
    return value


def _pattern(key: str, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.MULTILINE)
    except (re.error, OverflowError, RecursionError) as error:
        raise LoopError(f"{key} is not a regular expression: {error}") from None


def _command(key: str, text: str) -> Command:
    try:
        words = tuple(shlex.split(text))
    except ValueError as error:
        raise LoopError(f"{key} cannot be split into words: {str(error).lower()}") from None
    if runs_prompt_as_code(words):
        raise LoopError(
            f"{key} has {{prompt}} inside a script, which would run the prompt as code. Leave it out to use standard "
            """input, use {prompt_file}, or pass an argument: sh -c 'agent "$1"' sh {prompt}"""
        )
    return words if words and words[0] else ()


def _suggestion(word: str, known: Collection[str]) -> str:
    # A key in the wrong table is likelier than a misspelt one.
    moved = sorted(each for each in known if each.rpartition(".")[2] == word.rpartition(".")[2])
    close = moved[0] if moved else closest(word, known, cutoff=0.75)
    return f" Did you mean {close}?" if close else ""
