"""`loopguard feedback`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from .._core.words import counted
from .._journal.feedback_file import Feedback, read_feedback
from .._journal.journal import Journal
from .journal_option import JournalOption, reading
from .output import JsonOption, fail, print_json, say, warn

commands = typer.Typer()

_MAX_WARNINGS = 5


@commands.command()
def feedback(
    ids: Annotated[
        list[str] | None,
        typer.Argument(metavar="ID", help="A loop's id or the start of it, or a trace id, for all the trace's loops."),
    ] = None,
    success: Annotated[bool, typer.Option("--success", help="The run came out well.")] = False,
    failure: Annotated[bool, typer.Option("--failure", help="It did not.")] = False,
    right: Annotated[bool, typer.Option("--right", help="Its stop, made or only observed, was right.")] = False,
    wrong: Annotated[bool, typer.Option("--wrong", help="It should have gone on.")] = False,
    file: Annotated[
        str | None,
        typer.Option("--file", metavar="FILE", help="One id a line, and maybe a word from above. - is standard input."),
    ] = None,
    journal: JournalOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say how a run came out, or whether its stop was right. The latest feedback wins."""
    if (success and failure) or (right and wrong):
        fail("Give only one of --success and --failure, and only one of --right and --wrong.")
    answers = ({"success": success} if success or failure else {}) | ({"right": right} if right or wrong else {})
    if not ids and file is None:
        fail("Give the id of a loop or a trace, or --file FILE. `loopguard status --all` lists the ids.")
    if ids and not answers:
        fail("Give --success or --failure for the run, or --right or --wrong for its stop.")
    data = b"" if file is None else _contents(file)
    with reading(journal) as opened:
        if opened.path is None:
            fail("Feedback is added to the journal, so --journal must be a file, and not a pipe.")
        given = [Feedback(each, answers) for each in ids or ()] + read_feedback(data, file or "", answers)
        usable, problems = [], []
        for about, said in given:
            try:
                usable.append((_whole_id(opened, about, needs_stop="success" not in said), said))
            except LookupError as error:
                problems.append(str(error))
        if not usable or (problems and file is None):
            fail(f"{problems[0] if problems else f'{file} has no ids.'} No feedback was added.")
        opened.add_feedback(usable)
    for problem in problems[:_MAX_WARNINGS]:
        warn(problem)
    if as_json:
        print_json({"added": len(usable), "skipped": len(problems)})
    else:
        about = usable[0][0] if len(usable) == 1 else counted(len(usable), "id")
        skipped = f", and skipped {len(problems):,}" if problems else ""
        say(f"Added feedback on {about}{skipped}.")


def _contents(file: str) -> bytes:
    try:
        return sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    except OSError as error:
        fail(f"Cannot read {file}: {error.strerror or error}.")


def _whole_id(journal: Journal, wanted: str, *, needs_stop: bool) -> str:
    meaning, found = journal.find_as(wanted)
    if not found:
        raise LookupError(f"The journal has no loop or trace {wanted!r}. `loopguard status --all` lists them.")
    if meaning != "trace" and len(found) > 1:
        raise LookupError(f"{wanted!r} fits several loops, such as {found[0]} and {found[1]}. Give a loop's whole id.")
    about = wanted if meaning == "trace" else found[0]
    if needs_stop and not journal.has_stop(about):
        raise LookupError(f"{about} has no stop to be right or wrong. For a run, give --success or --failure.")
    return about
