"""The crontab line of a scheduled loop."""

import os
import re
import shlex
import sys
from pathlib import Path

from ..output import warn
from .loop_file import LoopError, LoopFile

_MACROS = ("@reboot", "@hourly", "@daily", "@midnight", "@weekly", "@monthly", "@yearly", "@annually")
_NAMES = {
    "month": ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"),
    "weekday": ("sun", "mon", "tue", "wed", "thu", "fri", "sat"),
}
_RANGES = {"minute": (0, 59), "hour": (0, 23), "day": (1, 31), "month": (1, 12), "weekday": (0, 7)}
_ITEM = re.compile(r"(?:\*|(\w{1,3})-(\w{1,3}))(?:/0?[1-9]\d?)?|(\w{1,3})", re.ASCII)
# Vixie cron and its descendants hold a command in 1,000 bytes.
_MAX_COMMAND_BYTES = 990


def cron_problem(expression: str) -> str | None:
    """Why cron would reject the expression, if it would."""
    if expression in _MACROS:
        return None
    parts = expression.lower().split()
    if len(parts) != len(_RANGES):
        return f"it has {len(parts)} fields, and needs five: minute, hour, day, month and weekday"
    for part, (name, (least, most)) in zip(parts, _RANGES.items(), strict=True):
        words = _NAMES.get(name, ())
        for item in part.split(","):
            match = _ITEM.fullmatch(item)
            bounds = filter(None, match.groups()) if match else ("",)
            if not all(each in words or (each.isdigit() and least <= int(each) <= most) for each in bounds):
                return f"{item!r} is no {name}, which is *, a number from {least} to {most}, a range, or */STEP"
    return None


def crontab_line(loop: LoopFile) -> str:
    if loop.trigger != "schedule" or not loop.cron:
        raise LoopError(f'{loop.path}: only a loop with trigger.type = "schedule" and a trigger.cron has a schedule')
    if problem := cron_problem(loop.cron):
        raise LoopError(f"{loop.path}: trigger.cron is not valid: {problem}")
    words = (sys.executable, "-m", "otel_loopguard", "run", str(loop.folder / loop.path.name))
    command = f"{' '.join(map(_quote, words))} # loopguard:{loop.slug}"
    # Cron's own PATH is too short to find an agent.
    folders = dict.fromkeys(each for each in os.get_exec_path() if Path(each).is_absolute())
    with_path = f"PATH={_quote(os.pathsep.join(folders))} {command}"
    if len(os.fsencode(with_path)) <= _MAX_COMMAND_BYTES:
        command = with_path
    else:
        warn("your PATH is too long for a crontab line. Set a PATH that finds the loop's commands in the crontab")
    return f"{' '.join(loop.cron.split())} {command}"


def _quote(word: str) -> str:
    """For cron and then the shell, whether or not that cron gives % and a doubled backslash a meaning."""
    if not word.isprintable():
        raise LoopError(f"a crontab line cannot hold the path {word!r}. Rename it")
    return "\\%".join(shlex.quote(part).replace("\\", "\\''") for part in word.split("%"))
