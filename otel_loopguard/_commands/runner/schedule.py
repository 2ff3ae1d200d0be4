"""The scheduled loops in the user's crontab. Every other line stays as it is."""

import os
import re
import shlex
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .lock import only_crontab_editor
from .loop_file import LoopError, LoopFile, slug_of

_ENTRY = re.compile(r"\s*(@\w+|[\d*]\S*(?:\s+\S+){4})\s+(.*?)\s+# loopguard:(\S+)\s*")
# The second is BusyBox's.
_NO_CRONTAB = re.compile(r"(?:crontab: )?no crontab for .*|crontab: can't open '[^/']*': No such file or directory")
_CRONTAB_SECONDS = 30


@dataclass(frozen=True)
class Entry:
    name: str
    cron: str
    path: str | None
    """None if the line was edited so that it does not show."""
    line: str

    def runs(self, path: Path) -> bool:
        return self.path is not None and os.path.realpath(self.path) == os.path.realpath(path)


def entries() -> list[Entry]:
    return _entries(_read())


def install(loop: LoopFile, line: str, warn: Callable[[str], None], *, dry_run: bool) -> tuple[str, bool]:
    """Returns the new crontab, and whether the line took the place of another."""
    with only_crontab_editor():
        lines = _read()
        old = [each for each in _entries(lines) if each.name == loop.slug or each.runs(loop.path)]
        for entry in old:
            if entry.path and not entry.runs(loop.path) and os.path.lexists(entry.path):
                raise LoopError(
                    f"another loop, {entry.path}, is scheduled as {entry.name}. "
                    f"Give this one another name, or run `loopguard schedule remove {entry.name}` first"
                )
        if any(each.rstrip().endswith(f"# loopforge:{loop.name}") and each.lstrip()[0] != "#" for each in lines):
            warn(f"loopforge schedules {loop.name} too, so it will run twice. Remove that line with `crontab -e`")
        # In the old line's place, since a variable such as MAILTO holds for the lines below it.
        place = lines.index(old[0].line) if old else len(lines)
        text = _joined([*lines[:place], line, *_without(lines[place:], old)])
        if not dry_run:
            _write(text)
    return text, bool(old)


def remove(name: str) -> list[Entry]:
    """By the loop's name or, failing that, its file or folder. Returns what was removed."""
    with only_crontab_editor():
        lines = _read()
        present = _entries(lines)
        old = (
            [each for each in present if each.name == name]
            or [each for each in present if each.runs(Path(name)) or each.runs(Path(name, "loop.toml"))]
            or [each for each in present if each.name == slug_of(name, default="")]
        )
        if not old:
            raise LoopError(f"{name} is not scheduled. `loopguard schedule list` shows what is")
        _write(_joined(_without(lines, old)))
    return old


def _entries(lines: list[str]) -> list[Entry]:
    matches = filter(None, map(_ENTRY.fullmatch, lines))
    return [Entry(each[3], " ".join(each[1].split()), _path_in(each[2]), each[0]) for each in matches]


def _path_in(command: str) -> str | None:
    try:
        words = shlex.split(command)
        return words[words.index("run") + 1]
    except (ValueError, IndexError):
        return None


def _without(lines: list[str], old: list[Entry]) -> list[str]:
    return [line for line in lines if all(line != entry.line for entry in old)]


def _joined(lines: list[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def _read() -> list[str]:
    done = _crontab("-l")
    if done.returncode and not (done.returncode == 1 and _NO_CRONTAB.fullmatch(_complaint(done)) and not done.stdout):
        raise LoopError(f"cannot read your crontab, so it was left alone. `crontab -l` says: {_complaint(done)}")
    text = done.stdout.decode(errors="surrogateescape")
    return text.removesuffix("\n").split("\n") if text else []


def _write(text: str) -> None:
    done = _crontab("-", text.encode(errors="surrogateescape"))
    if done.returncode:
        raise LoopError(f"crontab refused the change: {_complaint(done)}")


def _complaint(done: subprocess.CompletedProcess[bytes]) -> str:
    return " ".join(done.stderr.decode(errors="replace").split())[:500] or f"exit status {done.returncode}"


def _crontab(option: str, data: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    english = {**os.environ, "LC_ALL": "C"}
    try:
        return subprocess.run(
            ["crontab", option], input=data, capture_output=True, env=english, timeout=_CRONTAB_SECONDS, check=False
        )
    except FileNotFoundError:
        raise LoopError("there is no crontab command on the PATH. Install cron") from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LoopError(f"cannot run crontab: {error}") from None
