"""`loopguard replay`, and what `loopguard tune` shares with it."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from ..._guard.policy_file import resolve_policy
from ..output import ACTION_STYLES, fail, note, plain, print_json, say, stderr, stdout, warn
from ..policy_option import PolicyOption

if TYPE_CHECKING:
    from ..._sources.recordings.recording import Progress
    from .printout import Line

commands = typer.Typer()

_FILES_HELP = "OTLP, Jaeger, Tempo, Langfuse, console spans, or a coding agent's transcript. - is standard input."
_FAIL_HELP = "Exit with 1 if a loop is stopped short of its target, and 2 if none is found."
_EXIT_STOPPED = 1
_SECONDS_BETWEEN_LINES = 3.0
_NO_LOOPS = (
    "No span in the recording is an iteration, a model call or a tool call, so there is nothing to judge. "
    "Instrument the agent, or set loopguard.error_signal on each attempt's span."
)


@commands.command()
def replay(
    files: Annotated[list[str], typer.Argument(metavar="FILE", help=_FILES_HELP)],
    policy: PolicyOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line, for each trace.")] = False,
    fail_on_stop: Annotated[bool, typer.Option("--fail-on-stop", help=_FAIL_HELP)] = False,
) -> None:
    """Show what the guard would have done with recorded traces."""
    from ..._journal.words import judge_words
    from ..._sources.recordings.files import name_of
    from ..._sources.recordings.recording import open_recording, temporary_database
    from .player import Replay
    from .printout import Printout

    settings = resolve_policy(policy)
    if not as_json:  # JSON is often stored, so it has content only if the policy says so
        settings = replace(settings, record_excerpts=True)
    with temporary_database() as database:
        printout = Printout(database, as_json=as_json)
        with showing_progress() as progress, open_recording(progress) as recording:
            for path in files:
                recording.add(path)
            replayed = Replay(recording, settings)
            for trace in replayed:
                printout.add(trace)
        for entry in printout:
            print_json(entry) if as_json else _show(entry)
    for message in (*recording.warnings, *replayed.warnings):
        warn(message)
    if not printout.traces and not recording.transcripts.count:
        fail(f"There are no spans in {', '.join(map(name_of, files))}. Give a recording of traces.")
    if not as_json:
        say(printout.summary(replayed.after_stop), "bold")
    if calls := replayed.judge_calls:
        costs = [call.cost_usd for call in calls if call.cost_usd is not None]
        note(judge_words(len(calls), sum(call.tokens for call in calls), sum(costs) if costs else None))
    if not printout.loops:
        (fail if fail_on_stop else warn)(_NO_LOOPS)
    if fail_on_stop and printout.stopped:
        raise typer.Exit(_EXIT_STOPPED)


@contextmanager
def showing_progress() -> Iterator[Progress]:
    """On a terminal, one line that changes. Elsewhere, a new line now and then."""
    status = stderr.status("")
    last_stage, last_time = "", 0.0

    def show(line: str) -> None:
        nonlocal last_stage, last_time
        stage = line.split()[0]
        if stderr.is_terminal:
            status.update(plain(line))
            status.start()
        elif stage != last_stage or time.monotonic() - last_time > _SECONDS_BETWEEN_LINES:
            last_stage, last_time = stage, time.monotonic()
            note(line)

    try:
        yield show
    finally:
        status.stop()


def _show(described: list[Line]) -> None:
    lines = [plain(text, ACTION_STYLES[action] if action else "") for text, action in described]
    lines[0].stylize("bold")
    stdout.print(Text("\n").join(lines), end="\n\n", soft_wrap=True)
