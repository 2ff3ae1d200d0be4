"""The report as one HTML page, which has no script and loads nothing."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from html import escape
from importlib.resources import files

from ..._core.words import dollars
from ..loop_views import View
from .sections import Section, sections, summary

_MAX_BARS = 12
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"

Series = dict[str, tuple[str, Callable[[View], float]]]
"""By the class that gives its colour, a part of a bar: its label, and its size in some counts."""

_STOPS: Series = {
    "stopped": ("Stopped", lambda counts: counts["enforced_stops"]),
    "observed": ("Would stop", lambda counts: counts["observed_stops"]),
}


def page_of(report: View) -> str:
    next_steps = "".join(f"<li>{_with_code(step)}</li>" for step in report["next_steps"])
    body = f"""<p>{" ".join(map(escape, summary(report)))}</p>
{_figures(report)}
<div class="charts">{"".join(_charts(report))}</div>
{"".join(map(_table, sections(report)))}
<section><h2>What to do next</h2><ol>{next_steps}</ol></section>"""
    return document("Loopguard report", body)


def document(title: str, body: str) -> str:
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<link rel="icon" href="data:,">
<title>{title}</title>
<style>{style}</style>
<main>
<h1>{title}</h1>
{body}
</main>
</html>
"""


def _with_code(text: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))


def _figures(report: View) -> str:
    saved = dollars(report["saved_cost_usd"]) if report["saved_cost_usd"] else f"{report['saved_tokens']:,} tokens"
    figures = {
        "Loops": f"{report['loops']:,}",
        "Stopped": f"{report['enforced_stops']:,}",
        "Would stop": f"{report['observed_stops']:,}",
        "Wrong stops": f"{report['wrong_stops']:,}",
        "Cost, partly estimated" if report["estimated_cost_usd"] else "Cost": dollars(report["cost_usd"]),
        "Spent after would-be stops": saved,
    }
    return f"<dl>{''.join(f'<div><dt>{label}</dt><dd>{value}</dd></div>' for label, value in figures.items())}</dl>"


def _charts(report: View) -> Iterable[str]:
    is_priced = bool(report["cost_usd"])
    amount, title, words = ("cost_usd", "Cost", dollars) if is_priced else ("tokens", "Tokens", _count_words)
    spending: Series = {
        "observed": ("After a would-be stop", lambda counts: counts[f"saved_{amount}"] or 0),
        "other": ("The rest", lambda counts: max(0, (counts[amount] or 0) - (counts[f"saved_{amount}"] or 0))),
    }
    if report["stopped"] and len(report["timeline"]) > 1:
        yield _columns(f"Stops by {report['bucket']}", report, _STOPS, _count_words)
    if report[amount] and len(report["timeline"]) > 1:
        yield _columns(f"{title} by {report['bucket']}", report, spending, words)
    if report["stopped"]:
        yield _bars("Stops by reason", {each["reason"]: each for each in report["reasons"]}, _STOPS, _count_words)
    if report[amount]:
        yield _bars(f"{title} by agent", {each["name"]: each for each in report["agents"]}, spending, words)


def _count_words(count: float) -> str:
    return f"{count:,.0f}"


def _total(counts: View, series: Series) -> float:
    return sum(size_of(counts) for _, size_of in series.values())


def _parts(counts: View, series: Series, largest: float, side: str) -> str:
    sizes = {kind: size_of(counts) for kind, (_, size_of) in series.items()}
    return "".join(
        f'<i class="{kind}" style="{side}:{size / largest:.2%}"></i>' for kind, size in sizes.items() if size
    )


def _hint(label: str, counts: View, series: Series, words: Callable[[float], str]) -> str:
    return escape(f"{label}. " + ", ".join(f"{name}: {words(size_of(counts))}" for name, size_of in series.values()))


def _figure(title: str, series: Series, body: str, note: str = "") -> str:
    legend = "".join(f'<span><i class="{kind}"></i>{label}</span>' for kind, (label, _) in series.items())
    footnote = note and f'<p class="note">{note}</p>'
    return f'<figure><figcaption>{title}</figcaption><div class="legend">{legend}</div>{body}{footnote}</figure>'


def _columns(title: str, report: View, series: Series, words: Callable[[float], str]) -> str:
    buckets = {
        each["start"][: 16 if report["bucket"] == "hour" else 10].replace("T", " "): each for each in report["timeline"]
    }
    largest = max(_total(each, series) for each in buckets.values())
    columns = "".join(
        f'<div title="{_hint(start, each, series, words)}">{_parts(each, series, largest, "height")}</div>'
        for start, each in buckets.items()
    )
    body = (
        f'<div class="axis">{words(largest)}</div><div class="columns" role="img" aria-label="{title}">{columns}</div>'
        f'<div class="axis"><span>{min(buckets)}</span><span>{max(buckets)} UTC</span></div>'
    )
    return _figure(title, series, body, "Earlier days are not drawn." if report["timeline_is_cut"] else "")


def _bars(title: str, rows: dict[str, View], series: Series, words: Callable[[float], str]) -> str:
    rows = {label: counts for label, counts in rows.items() if _total(counts, series)}
    ranked = sorted(rows.items(), key=lambda row: -_total(row[1], series))
    largest = _total(ranked[0][1], series)
    bars = "".join(
        f'<span>{escape(label)}</span><div title="{_hint(label, each, series, words)}">'
        f"{_parts(each, series, largest, 'width')}</div><b>{words(_total(each, series))}</b>"
        for label, each in ranked[:_MAX_BARS]
    )
    note = f"These are the largest {_MAX_BARS} of {len(rows):,}." if len(rows) > _MAX_BARS else ""
    return _figure(title, series, f'<div class="bars">{bars}</div>', note)


def _table(section: Section) -> str:
    kinds = [
        f' data-heading="{heading.lstrip(">")}"' + (' class="number"' if heading.startswith(">") else "")
        for heading in section.headings
    ]

    def row(cells: Iterable[str], tag: str) -> str:
        return "".join(f"<{tag}{kind}>{escape(cell)}</{tag}>" for kind, cell in zip(kinds, cells, strict=True))

    head = row((heading.lstrip(">") for heading in section.headings), "th")
    body = "".join(
        f'<tr class="{"part" if each[0].startswith(" ") else "whole"}">{row(each, "td")}</tr>' for each in section.rows
    )
    note = section.note and f'<p class="note">{escape(section.note)}</p>'
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    return f'<section><h2>{section.title}</h2><div class="wide" tabindex="0">{table}</div>{note}</section>'
