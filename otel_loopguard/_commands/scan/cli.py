"""`loopguard scan`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ..._core.policy import Policy
from ..._guard.policy_file import resolve_policy
from ..output import fail, print_json, say, warn
from ..replay.cli import showing_progress
from ..report.cli import SinceOption, moment, write_page

commands = typer.Typer()


@commands.command()
def scan(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="PATH", help="Transcripts, or folders of them. Defaults to the agents' own folders."),
    ] = None,
    since: SinceOption = None,
    policy: Annotated[Path | None, typer.Option(metavar="FILE", help="Judge by this policy.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write one self-contained page.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """List the loops in the transcripts of Claude Code, Codex and Gemini CLI, costliest first."""
    from ..._sources.transcripts.places import usual_folders
    from .findings import find_loops
    from .wording import lines_of, page_of, summary

    if missing := next((path for path in paths or () if not path.exists()), None):
        fail(f"There is no file or folder {missing}.")
    # LOOPGUARD_POLICY is not read, since it may name a judge, and a scan sends nothing unless it is told to.
    settings = resolve_policy(policy) if policy else Policy()
    with showing_progress() as progress:
        found = find_loops(paths or usual_folders(), settings, moment(since) if since else None, progress)
    for message in found.warnings:
        warn(message)
    if html:
        write_page(page_of(found), html)
    if as_json:
        print_json(asdict(found))
        return
    for loop in () if html else found.loops:
        for number, line in enumerate(lines_of(loop)):
            say(f"  {line}" if number else line, "" if number else "bold")
        say()
    for line in summary(found):
        say(line)
