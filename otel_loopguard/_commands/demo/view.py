"""How the demo looks, in 80 columns."""

import math
from collections.abc import Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from ... import Action, Decision, Reason
from ..._core.words import dollars
from .scenarios import CAP, ScenarioResult

_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.-:=+*#"
_WIDTH = 79
INTRODUCTION = Text.from_markup(
    f"[bold]Four agents and four solvers, each with a cap of {CAP} steps or iterations.[/]\n"
    "[dim]A square is a step. A bar is an error, on a log scale. Marks: [/]"
    "[yellow]![/][dim] warning, [/][red]x[/][dim] stop.[/]\n"
)


def card(result: ScenarioResult, *, ascii_only: bool) -> RenderableType:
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
    frame = Table.grid(Column(width=_WIDTH))
    frame.add_row(Group(title, Padding(Group(body, Text(message, "dim")), (0, 0, 1, 2))))
    return frame


def total(results: Sequence[ScenarioResult]) -> RenderableType:
    saved = sum(result.saved for result in results)
    stopped = sum(result.decision.should_stop for result in results)
    text = f"The guard stopped {stopped} loops, and saved {saved} of their {stopped * CAP} steps or iterations."
    return Text(text, "bold")


def as_json(result: ScenarioResult) -> dict[str, Any]:
    return {
        "name": result.name,
        "errors": result.errors,
        "used": len(result.history),
        "cap": CAP,
        "saved": result.saved,
        "decision": result.decision.to_dict(),
    }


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
