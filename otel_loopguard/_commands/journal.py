"""The commands that read the journal: `status`, `metrics`, `graph`, `history` and `prune`."""

import json
import math
import time
from typing import Annotated

import typer

from .._core.words import counted
from .._journal.pruning import prune_journal
from .._journal.work_graph import mermaid
from .journal_option import JournalOption, journal_path, reading
from .journal_tables import print_history, print_metrics, print_status, print_tree
from .output import JsonOption, fail, print_json, stdout, warn

commands = typer.Typer()

_MAX_TRAJECTORY = 1000


@commands.command()
def status(
    show_all: Annotated[bool, typer.Option("--all", help="List the loops that have ended too.")] = False,
    journal: JournalOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the journal's active loops, and those whose process died."""
    with reading(journal) as opened:
        loops = opened.overviews(only_active=not show_all)
        if as_json:
            for loop in loops:
                print_json(loop)
        else:
            print_status(loops, out_of=0 if show_all else opened.count())


@commands.command()
def metrics(
    wanted: Annotated[str, typer.Argument(metavar="LOOP_ID", help="A loop's id or its start, trace id, or name.")],
    journal: JournalOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show one loop's counts, cost, trajectory and verdict."""
    with reading(journal) as opened:
        meaning, found = opened.find_as(wanted)
        many = f"{len(found)}{' or more' if len(found) == opened.MAX_FOUND else ''} loops"
        if len(found) > 1 and meaning == "name":
            warn(f"{many} have this name. This is the latest.")
        elif len(found) > 1:
            fail(f"{wanted!r} fits {many}, such as {found[0]} and {found[1]}. Give a loop's whole id.")
        loop = opened.detail(found[0], _MAX_TRAJECTORY) if found else None
    if loop is None:
        fail(f"The journal has no loop {wanted!r}. `loopguard status --all` lists its loops.")
    for_the_page = ("spark", "revision", "canResume")
    (print_json if as_json else print_metrics)({key: each for key, each in loop.items() if key not in for_the_page})


@commands.command()
def graph(
    as_mermaid: Annotated[bool, typer.Option("--mermaid", help="Print a Mermaid flowchart.")] = False,
    journal: JournalOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show which orchestrators gave work to which workers."""
    if as_json and as_mermaid:
        fail("Give --json or --mermaid, not both.")
    with reading(journal) as opened:
        nodes = opened.graph()
    if as_json:
        print_json(*nodes)
    elif as_mermaid:
        stdout.print(mermaid(nodes), soft_wrap=True)
    else:
        print_tree(nodes)


@commands.command()
def history(
    count: Annotated[int, typer.Argument(metavar="N", min=1, max=10**9, help="How many events.")] = 20,
    journal: JournalOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the journal's latest events, oldest first."""
    with reading(journal) as opened:
        latest = opened.history(count)
    if as_json:
        for entry in latest:
            # Python reads NaN and Infinity, which other programs would not.
            print_json(json.loads(entry.line, parse_constant=lambda _: None))
    else:
        print_history([(entry.record, entry.loop_name) for entry in latest])


@commands.command()
def prune(
    days: Annotated[float, typer.Argument(metavar="DAYS", help="Keep what happened in this many days.")] = 30,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would go, and change nothing.")] = False,
    journal: JournalOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove old loops that have ended or were abandoned. Programs can go on writing meanwhile."""
    if not (math.isfinite(days) and days >= 0):
        fail(f"DAYS must be a number of at least 0, not {days}.")
    pruned = prune_journal(journal_path(journal), time.time() - days * 86_400, dry_run=dry_run)
    for message in pruned.problems:
        warn(message)
    if as_json:
        counts = {"removedLoops": pruned.loops, "removedEvents": pruned.events, "keptLoops": pruned.kept_loops}
        print_json(counts | {"dryRun": dry_run})
    else:
        stdout.print(
            f"{'Would remove' if dry_run else 'Removed'} {counted(pruned.loops, 'loop')} "
            f"({counted(pruned.events, 'event')}) older than {days:g} {'day' if days == 1 else 'days'}, "
            f"leaving {pruned.kept_loops:,}."
        )
