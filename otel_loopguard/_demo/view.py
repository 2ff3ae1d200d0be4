"""How the demo looks, in 80 columns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from .. import Action, Decision, Reason
from .scenarios import CAP, Outcome

_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.-:=+*#"
_WIDTH = 79


def introduction() -> RenderableType:
    return Text.assemble(
        (f"Four agents and four solvers, each with a cap of {CAP} steps or iterations.\n", "bold"),
        ("A square is a step. A bar is an error, on a log scale. Marks: ", "dim"),
        ("!", "yellow"),
        (" warning, ", "dim"),
        ("x", "red"),
        (" stop.\n", "dim"),
    )


def card(outcome: Outcome, *, ascii_only: bool) -> RenderableType:
    decision, errors = outcome.decision, outcome.errors
    if errors:
        cells = [bar * 2 for bar in _bars(errors, _ASCII_BARS if ascii_only else _BARS)]
        figures = f"error {errors[0]:.3g} to {errors[-1]:.3g}"
    else:
        cells = ["[]" if ascii_only else "■ "] * len(outcome.history)
        figures = f"{decision.totals.tokens:,} tokens, ${decision.totals.cost_usd or 0:.3f}"
    chart, marks = Text(), Text()
    for cell, verdict in zip(cells, outcome.history, strict=True):
        chart.append(cell, _colour(verdict))
        marks.append({Action.WARN: "! ", Action.STOP: "x "}.get(verdict.action, "  "), _colour(verdict))
    chart.append(("." if ascii_only else "·").ljust(2) * (CAP - len(cells)), "dim")
    used = f"{len(cells)} {'iterations' if errors else 'steps'}, {outcome.saved} saved"
    message = decision.message or "It finished by itself, and the guard left it alone."
    if decision.rollback:
        message += " Roll back to it."
    body = Table.grid(padding=(0, 2))
    body.add_column(width=2 * CAP, no_wrap=True)
    body.add_column()
    body.add_row(chart, Text(figures))
    body.add_row(marks, Text(used, "bold"))
    title = Table.grid(expand=True)
    title.add_column()
    title.add_column(justify="right")
    title.add_row(
        Text.assemble((outcome.name, "bold"), "  ", (outcome.summary, "dim")),
        Text(_verdict(decision), f"bold {_colour(decision)}"),
    )
    frame = Table.grid()
    frame.add_column(width=_WIDTH)
    frame.add_row(Group(title, Padding(Group(body, Text(message, "dim")), (0, 0, 1, 2))))
    return frame


def total(outcomes: Sequence[Outcome]) -> RenderableType:
    saved = sum(outcome.saved for outcome in outcomes)
    stopped = sum(outcome.decision.should_stop for outcome in outcomes)
    return Text(
        f"The guard stopped {stopped} loops, and saved {saved} of their {stopped * CAP} steps or iterations.", "bold"
    )


def as_json(outcome: Outcome) -> dict[str, Any]:
    return {
        "name": outcome.name,
        "errors": outcome.errors,
        "used": len(outcome.history),
        "cap": CAP,
        "saved": outcome.saved,
        "decision": outcome.decision.to_dict(),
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
