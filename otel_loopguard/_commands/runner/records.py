"""What a run and its iterations did, and their entries in the ledger and the trace file."""

import json
import os
import shlex
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import Any

from ..._core.decision import Decision
from .agent_output import Markers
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
    usage: dict[str, Any] | None = None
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

    def rank(self) -> tuple[float, ...]:
        """The best is the latest that passed, else the first with the fewest errors, else the latest."""
        if self.number and (self.verified or self.passed):
            return 2, bool(self.passed), self.number
        if self.errors is not None:
            # The start loses a tie. With no errors left, a later iteration has done more for the other checks.
            return 1, -self.errors, self.number > 0, -self.number if self.errors else self.number
        return 0, "act" in self.stages, self.passed is not None, self.number


@dataclass(kw_only=True)
class RunResult:
    """How a run ended. `run --json` prints these fields."""

    loop: str
    owner: str | None
    reason: str = "error"
    message: str = ""
    iterations: int = 0
    best_iteration: int | None = None
    """0 when the starting point was better than every iteration."""
    best_commit: str | None = None
    branch: str | None = None
    last_branch: str | None = None
    worktree: str | None = None
    """Its folder, if it was kept because it holds work that no commit has."""
    tokens: int | None = None
    cost_usd: float | None = None
    trace_id: str | None = None
    exit_code: int = 2


def open_records(loop: LoopFile) -> None:
    """Creates the files, so that one which cannot be written is found before the agent has spent anything."""
    if loop.ledger:
        _append(loop.folder / loop.ledger, "", LEDGER_HEADING)
    if loop.trace_file:
        _append(loop.folder / loop.trace_file, "", mode=_OWNER_ONLY)


def record(loop: LoopFile, iteration: Iteration, decision: Decision, worktree: Path | None) -> None:
    now = datetime.now(timezone.utc)
    if loop.ledger:
        did = iteration.summary.replace("|", "¦").replace("<", "\\<")
        row = f"{now:%Y-%m-%d %H:%M}Z | {iteration.number} | {did} | {iteration.check_result} | {iteration.outcome}"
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
            "usage": iteration.usage,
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
