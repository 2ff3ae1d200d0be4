"""`loopguard report`."""

import re
import time
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated

import typer

from ..._guard.policy_file import resolve_policy
from ..._journal.loop_views import View
from ..._journal.report.data import report_of
from ..._journal.report.page import page_of
from ..._journal.report.sections import sections, summary
from ..journal_option import JournalOption, journal_to_read
from ..output import fail, note, plain, plain_table, print_json, stdout, warn
from ..replay.cli import showing_progress
from .inputs import open_inputs

commands = typer.Typer()

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
_DURATION = re.compile(r"(\d{1,9}(?:\.\d+)?) ?(s|secs?|seconds?|m|mins?|minutes?|h|hours?|d|days?|w|weeks?)")

SinceOption = Annotated[
    str | None,
    typer.Option(metavar="WHEN", help="Only loops active since then: 30m, 24h, 7d, 2w, or a date such as 2026-03-01."),
]


@commands.command()
def report(
    context: typer.Context,
    files: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="FILE",
            help="Journals, or recordings that `replay` reads. - is standard input. Defaults to --journal.",
        ),
    ] = None,
    since: SinceOption = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write one self-contained page with charts.")
    ] = None,
    policy: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Judges recordings, and is checked for drift. Defaults to LOOPGUARD_POLICY."),
    ] = None,
    journal: JournalOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Total up the stops, made or only observed, what was spent after them, and what to do next."""
    start = None if since is None else moment(since)
    source = context.get_parameter_source("journal")
    if not files or (source is not None and source.name == "COMMANDLINE"):
        files = [*(files or ()), str(journal_to_read(journal))]
    settings = resolve_policy(policy)
    with showing_progress() as progress:
        inputs = open_inputs(files, settings, progress)
    with inputs.journal as opened:
        found = report_of(opened, start, settings)
    for message in inputs.warnings:
        warn(message)
    is_tuned = any(each.risk.baseline for each in (settings, *settings.loops.values()))
    if policy and not (inputs.has_recordings or is_tuned):
        warn("--policy changed nothing. A journal holds the verdicts that were given when it was written.")
    if html:
        write_page(page_of(found), html)
    if as_json:
        print_json(found)
    elif not html:
        _print(found)


def moment(text: str) -> float:
    """A date or a time without a zone is the user's own."""
    if match := _DURATION.fullmatch(text.strip()):
        return time.time() - float(match[1]) * _UNIT_SECONDS[match[2][0]]
    try:
        return datetime.fromisoformat(re.sub("[Zz]$", "+00:00", text)).astimezone(timezone.utc).timestamp()
    except (ValueError, OverflowError, OSError):
        fail(f"--since must be like 30m, 24h, 7d, 2w, 2026-03-01 or 2026-03-01T09:30Z, not {text!r}.")


def write_page(page: str, path: Path) -> None:
    try:
        # As in `report --html runs.jsonl`, where the journal was meant as the input.
        if path.is_file() and path.suffix.lower() not in (".html", ".htm") and not _is_page_or_empty(path):
            fail(f"--html would overwrite {path}, which is not a page. Give a new file, such as report.html.")
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        fail(f"Cannot write {path}: {error.strerror or error}.")
    note(f"Wrote {path}.")


def _is_page_or_empty(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(1) in (b"", b"<")


def _print(found: View) -> None:
    for line in summary(found):
        stdout.print(plain(line))
    for section in sections(found):
        table = plain_table(*section.headings)
        for column, heading in zip(table.columns, section.headings, strict=True):
            column.no_wrap = heading.startswith(">")
        for row in section.rows:
            table.add_row(*map(plain, row))
        stdout.print(f"\n{section.title}", style="bold")
        stdout.print(table)
        if section.note:
            stdout.print(plain(section.note, "dim"))
    stdout.print("\nWhat to do next", style="bold")
    steps = plain_table(">", "")
    steps.show_header, steps.padding = False, (0, 1, 0, 0)
    for number, step in enumerate(found["next_steps"], 1):
        steps.add_row(f"{number}.", plain(step))
    stdout.print(steps)
