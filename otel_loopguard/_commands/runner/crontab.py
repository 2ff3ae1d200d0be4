"""The scheduled loops in the user's crontab. Every other line stays as it is."""

import os
import re
import shlex
import subprocess
from pathlib import Path
from typing import NamedTuple

from .loop_file import LoopError

_ENTRY = re.compile(r"\s*(@\w+|[\d*]\S*(?:\s+\S+){4})\s+(.*?)\s+# loopguard:(\S+)\s*")
# The second is BusyBox's.
_NO_CRONTAB = re.compile(r"(?:crontab: )?no crontab for .*|crontab: can't open '[^/']*': No such file or directory")
_WAIT_SECONDS = 30


class Entry(NamedTuple):
    name: str
    cron: str
    path: str | None
    """None if the line was edited so that it does not show."""
    line: str

    def runs(self, path: Path) -> bool:
        return self.path is not None and os.path.realpath(self.path) == os.path.realpath(path)


class Crontab:
    def __init__(self) -> None:
        status, output, complaint = _crontab("-l")
        if status and not (status == 1 and _NO_CRONTAB.fullmatch(complaint) and not output):
            raise LoopError(f"cannot read your crontab, so it was left alone. `crontab -l` says: {complaint}")
        self._lines = output.decode(errors="surrogateescape").removesuffix("\n").split("\n") if output else []
        matches = filter(None, map(_ENTRY.fullmatch, self._lines))
        self.entries = [Entry(each[3], " ".join(each[1].split()), _path_in(each[2]), each[0]) for each in matches]

    def __bytes__(self) -> bytes:
        return "".join(f"{line}\n" for line in self._lines).encode(errors="surrogateescape")

    def has_tag(self, tag: str) -> bool:
        return any(line.rstrip().endswith(f"# {tag}") and line.lstrip()[0] != "#" for line in self._lines)

    def replace(self, old: list[Entry], *new: str) -> None:
        """In the first old line's place, since a variable such as MAILTO holds for the lines below it."""
        place = self._lines.index(old[0].line) if old else len(self._lines)
        self._lines = [line for line in self._lines if all(line != entry.line for entry in old)]
        self._lines[place:place] = new

    def write(self) -> None:
        status, _, complaint = _crontab("-", bytes(self))
        if status:
            raise LoopError(f"crontab refused the change: {complaint}")


def _path_in(command: str) -> str | None:
    try:
        words = shlex.split(command)
        return words[words.index("run") + 1]
    except (ValueError, IndexError):
        return None


def _crontab(option: str, data: bytes = b"") -> tuple[int, bytes, str]:
    """Its exit status, its output, and what it says is wrong."""
    english = {**os.environ, "LC_ALL": "C"}
    try:
        done = subprocess.run(["crontab", option], input=data, capture_output=True, env=english, timeout=_WAIT_SECONDS)
    except FileNotFoundError:
        raise LoopError("there is no crontab command on the PATH. Install cron") from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LoopError(f"cannot run crontab: {error}") from None
    complaint = " ".join(done.stderr.decode(errors="replace").split())[:500] or f"exit status {done.returncode}"
    return done.returncode, done.stdout, complaint
