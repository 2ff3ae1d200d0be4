"""How the demo looks, in 80 columns."""

import math
import sys
from collections.abc import Iterable, Sequence

from rich.console import Group
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from ... import Action, Decision, Reason
from ..._core.words import dollars
from ..output import print_json, say, stdout
from .scenarios import CAP, ScenarioResult

_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.-:=+*#"
_WIDTH = 79
_INTRODUCTION = Text.from_markup(
    f"[bold]Four agents and four solvers, each with a cap of {CAP} steps or iterations.[/]\n"
    "[dim]A square is a step. A bar is an error, on a log scale. Marks: [/]"
    "[yellow]![/][dim] warning, [/][red]x[/][dim] stop.[/]\n"
)


def show(results: Iterable[ScenarioResult]) -> None:
    stdout.print(_INTRODUCTION)
    saved = stopped = 0
    for result in results:
        stdout.print(_card(result, ascii_only=stdout.options.ascii_only), width=_WIDTH)
        saved += result.saved
        stopped += result.decision.should_stop
    say(f"The guard stopped {stopped} loops, and saved {saved} of their {stopped * CAP} steps or iterations.", "bold")


def show_as_json(results: Iterable[ScenarioResult]) -> None:
    for each in results:
        counts = {"used": len(each.history), "cap": CAP, "saved": each.saved}
        print_json({"name": each.name, "errors": each.errors, **counts, "decision": each.decision.to_dict()})
        sys.stdout.flush()


def _card(result: ScenarioResult, *, ascii_only: bool) -> Group:
    decision, errors = result.decision, result.errors
    if errors:
        cells = [bar * 2 for bar in _bars(errors, _ASCII_BARS if ascii_only else _BARS)]
        figures = f"error {errors[0]:.3g} to {errors[-1]:.3g}"
    else:
        cells = ["[]" if ascii_only else "■ "] * len(result.history)
        figures = f"{decision.totals.tokens:,} tokens, {dollars(decision.totals.cost_usd or 0)}"
    chart, marks = Text(), Text()
    for cell, verdict in zip(cells, result.history, strict=True):
        chart.append(cell, _colour(verdict))
        marks.append({Action.WARN: "! ", Action.STOP: "x "}.get(verdict.action, "  "), _colour(verdict))
    chart.append(("." if ascii_only else "·").ljust(2) * (CAP - len(cells)), "dim")
    used = f"{len(cells)} {'iterations' if errors else 'steps'}, {result.saved} saved"
    message = decision.message or "It finished by itself, and the guard left it alone."
    if decision.rollback:
        message += " Roll back to it."
    body = Table.grid(Column(width=2 * CAP, no_wrap=True), Column(), padding=(0, 2))
    body.add_row(chart, Text(figures))
    body.add_row(marks, Text(used, "bold"))
    title = Table.grid(Column(), Column(justify="right"), expand=True)
    name = Text.assemble((result.name, "bold"), "  ", (result.summary, "dim"))
    title.add_row(name, Text(_verdict(decision), f"bold {_colour(decision)}"))
    return Group(title, Padding(Group(body, Text(message, "dim")), (0, 0, 1, 2)))


def _bars(errors: Sequence[float], bars: str) -> list[str]:
    levels = [math.log10(error) for error in errors]
    low, high = min(levels), max(levels)
    return [bars[round((level - low) / (high - low or 1) * (len(bars) - 1))] for level in levels]


def _verdict(decision: Decision) -> str:
    if decision.action is not Action.STOP:
        return "healthy"
    return f"{'stop' if decision.enforced else 'would stop'}: {decision.reason}"


def _colour(decision: Decision) -> str:
    if decision.action is Action.CONTINUE or decision.reason == Reason.TARGET_MET:
        return "green"
    return "yellow" if decision.action is Action.WARN else "red"
