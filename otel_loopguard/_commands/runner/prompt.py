"""Builds the agent's prompt, afresh for each iteration."""

import os

from ..._system.encodings import decode
from .loop_file import LoopError, LoopFile
from .records import Iteration

_MAX_FILE_BYTES = 1 << 20
_FEEDBACK_LENGTH = 4000
# Linux takes 128 KiB in one argument, and a ledger grows for ever.
_LEDGER_HEAD_BYTES = 8 << 10
_LEDGER_TAIL_BYTES = 24 << 10


def build_prompt(loop: LoopFile, previous: Iteration, advice: str) -> str:
    """It starts with a heading, so no command takes it for an option."""
    checks = (previous.stages.get(name) for name in ("verify", "review", "eval"))
    failed = next((each for each in checks if each and (not each.succeeded or previous.errors)), None)
    sections = {
        "Goal": loop.goal,
        **{f"Skill: {name}": _read(loop, name) for name in loop.skills},
        "Ledger of earlier iterations": _read(loop, loop.ledger, is_ledger=True),
        "Task": _read(loop, loop.prompt_file),
        "End of the last check's output": failed.output[-_FEEDBACK_LENGTH:] if failed else "",
        "Advice": advice,
    }
    parts = [f"# {title}\n\n{text.strip()}\n" for title, text in sections.items() if text.strip()]
    return "\n".join(parts) or f"# Loop: {loop.name}\n"


def waits_for_agent(loop: LoopFile) -> bool:
    """Whether passing checks are the goal only once the agent also says GOAL-REACHED."""
    if "progress" in loop.tables and not loop.counts_errors:
        return True
    files = (_read(loop, name) for name in (*loop.skills, loop.prompt_file))
    return any("GOAL-REACHED" in text for text in (loop.goal, loop.until, *loop.act, *files))


def _read(loop: LoopFile, name: str, *, is_ledger: bool = False) -> str:
    if not name or (name != loop.prompt_file and loop.missing(name)):  # no agent is paid to run without its task
        return ""
    path = loop.folder / name
    try:
        with path.open("rb") as file:
            if is_ledger and path.stat().st_size > _LEDGER_HEAD_BYTES + _LEDGER_TAIL_BYTES:
                head = file.read(_LEDGER_HEAD_BYTES).rpartition(b"\n")[0]
                file.seek(-_LEDGER_TAIL_BYTES, os.SEEK_END)
                data = head + b"\n(older entries are left out)\n" + file.read(_LEDGER_TAIL_BYTES).partition(b"\n")[2]
            else:
                data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise LoopError(f"cannot read {path} ({error.strerror})") from None
    if len(data) > _MAX_FILE_BYTES:
        raise LoopError(f"{path} is over 1 MiB, too much for a prompt. Shorten it")
    return decode(data, errors="replace").replace("\r\n", "\n")
