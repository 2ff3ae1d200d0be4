"""`loopguard replay`, and what `loopguard tune` shares with it."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from .._engine.checks import PolicyError
from .._policy_file import resolve_policy
from .output import ACTION_STYLES, fail, plain, print_json, stderr, stdout, warn

if TYPE_CHECKING:
    from .._recordings.loading import Progress
    from .._replay.results import Replay

commands = typer.Typer()

_EXIT_STOPPED = 1
_SECONDS_BETWEEN_LINES = 3.0
_NO_LOOPS = (
    "No span in the recording is an iteration, a model call or a tool call, so there is nothing to judge. "
    "Instrument the agent, or set loopguard.error_signal on each attempt's span."
)


@commands.command()
def replay(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE",
            help="OTLP JSON, JSON Lines or protobuf, or Jaeger's or Tempo's JSON; gzipped or not. - is standard input.",
        ),
    ],
    policy: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A policy file. Defaults to LOOPGUARD_POLICY.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line, for each trace.")] = False,
    fail_on_stop: Annotated[
        bool, typer.Option("--fail-on-stop", help="Exit with 1 if a loop is stopped before it meets its target.")
    ] = False,
) -> None:
    """Show what the guard would have done with recorded traces."""
    from .._recordings.errors import RecordingError
    from .._recordings.loading import Loader, name_of
    from .._replay import player
    from .._replay.results import is_cut_off

    try:
        settings = resolve_policy(policy)
        with showing_progress() as progress:
            loader = Loader(progress)
            for path in files:
                loader.add(path, loader.read(path))
            result = player.replay(loader.spans, settings, progress)
    except (PolicyError, RecordingError) as error:
        fail(error)
    if not loader.spans:
        fail(f"There are no spans in {', '.join(map(name_of, files))}. Give a recording of traces.")
    if as_json:
        for trace in result.traces:
            print_json(trace.to_dict())
    else:
        _show(result)
    for message in (*loader.warnings, *result.warnings, *([] if result.loops else [_NO_LOOPS])):
        warn(message)
    if fail_on_stop and any(is_cut_off(each.decision) for each in result.loops):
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
            stderr.print(plain(line), soft_wrap=True)

    try:
        yield show
    finally:
        status.stop()


def _show(result: Replay) -> None:
    from .._replay.timeline import describe_loop, summarise

    for replayed in result.loops:
        lines = [plain(text, ACTION_STYLES[action] if action else "") for text, action in describe_loop(replayed)]
        lines[0].stylize("bold")
        stdout.print(Text("\n").join(lines), end="\n\n", soft_wrap=True)
    stdout.print(plain(summarise(result), "bold"), soft_wrap=True)
