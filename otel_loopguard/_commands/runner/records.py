"""What an iteration did, and its entries in the ledger and the trace file."""

import json
import os
import shlex
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from functools import partial
from pathlib import Path

from ... import Decision
from .agent_output import Markers, ReportedUsage
from .loop_file import LoopError, LoopFile
from .processes import Finished

TRACE_VERSION = 1
LEDGER_HEADING = """\
# Ledger

Each iteration adds a row. Notes that you write above the table reach the agent too.

| when | iteration | did | verified | outcome |
|---|---|---|---|---|
"""

_SUMMARY_LENGTH = 160
_OWNER_ONLY = 0o600  # the trace file holds whatever the commands print, secrets included


@dataclass
class Iteration:
    number: int
    started_at: datetime = field(default_factory=lambda: datetime.now(timezone.utc))
    stages: dict[str, Finished] = field(default_factory=dict)
    said: str = ""
    markers: dict[str, Markers] = field(default_factory=dict)
    """By stage."""
    usage: ReportedUsage | None = None
    verified: bool | None = None
    """None when verify did not run to its end."""
    passed: bool | None = None
    """Verify and eval together."""
    errors: float | None = None
    progressed: bool | None = None
    outcome: str = "ok"
    commit: str | None = None

    @property
    def summary(self) -> str:
        """The first line that the agent said."""
        line = self.said.strip().partition("\n")[0][:_SUMMARY_LENGTH]
        line = "".join(each if each.isprintable() else " " for each in line)
        act = self.stages.get("act")
        if act is not None and act.exit_code and not act.was_cut_short:
            return f"(exit status {act.exit_code}) {line}".strip()
        return line or "(no output)"

    @property
    def check_result(self) -> str:
        word = {None: "not checked", True: "yes", False: "no"}[self.passed]
        return f"{word}, error {self.errors:g}" if self.errors else word


def open_records(loop: LoopFile) -> None:
    """Creates the files, so that one which cannot be written is found before the agent has spent anything."""
    if loop.ledger:
        _append(loop.folder / loop.ledger, "", LEDGER_HEADING)
    if loop.trace_file:
        _append(loop.folder / loop.trace_file, "", mode=_OWNER_ONLY)


def record(loop: LoopFile, iteration: Iteration, decision: Decision, worktree: Path | None) -> None:
    now = datetime.now(timezone.utc)
    if loop.ledger:
        cells = (
            f"{now:%Y-%m-%d %H:%M}Z",
            iteration.number,
            iteration.summary,
            iteration.check_result,
            iteration.outcome,
        )
        row = " | ".join(str(cell).replace("|", "¦").replace("<", "\\<") for cell in cells)
        _append(loop.folder / loop.ledger, f"| {row} |\n", LEDGER_HEADING)
    if loop.trace_file:
        entry = {
            "version": TRACE_VERSION,
            "loop": loop.name,
            "goal": loop.goal,
            "owner": loop.owner or None,
            "trace_id": decision.trace_id,
            "iteration": iteration.number,
            "started_at": iteration.started_at.isoformat(),
            "finished_at": now.isoformat(),
            "outcome": iteration.outcome,
            "error_signal": iteration.errors,
            "state": str(decision.state),
            "progress": iteration.progressed,
            "usage": iteration.usage and asdict(iteration.usage),
            "commit": iteration.commit,
            "worktree": worktree and str(worktree),
            **{name: _stage(finished) for name, finished in iteration.stages.items()},
        }
        _append(loop.folder / loop.trace_file, json.dumps(entry) + "\n", mode=_OWNER_ONLY)


def _stage(finished: Finished) -> dict[str, object]:
    return {
        "command": shlex.join(finished.command),
        "exit_code": finished.exit_code,
        "passed": finished.succeeded,
        "seconds": round(finished.seconds, 3),
        "output": finished.output,
    }


def _append(path: Path, text: str, heading: str = "", mode: int = 0o666) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "a+b", opener=partial(os.open, mode=mode)) as file:
            if file.tell() == 0:
                text = heading + text
            elif text:
                file.seek(-1, os.SEEK_END)
                text = text if file.read(1) == b"\n" else "\n" + text
            file.write(text.encode(errors="replace"))
    except OSError as error:
        raise LoopError(f"cannot write {path} ({error.strerror})") from None
