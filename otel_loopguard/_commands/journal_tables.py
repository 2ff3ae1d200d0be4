"""The journal's loops and events, laid out for people."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime

from rich.cells import cell_len
from rich.table import Column, Table
from rich.text import Text
from rich.tree import Tree

from .._core.words import counted, dollars, percent
from .._journal.format import Record
from .._journal.loop_views import View
from .._journal.words import describe, number_words, stop_words, success_words, verdict_words
from .output import ACTION_STYLES, plain, plain_table, say, stdout

_STATUS_STYLES = {"running": "cyan", "abandoned": "magenta", "failed": "red", "timeout": "red"}
_LOOPS_IN_A_TABLE = 500
_SHOWN_POINTS = 30
_TRACE_ID_LENGTH = 32
_OTHER_COLUMNS_WIDTH = 56


def print_status(loops: Iterator[View], *, out_of: int) -> None:
    """A long list is several tables, since a table is held in memory until its last row."""
    listed = 0
    while some := list(itertools.islice(loops, _LOOPS_IN_A_TABLE)):
        stdout.print(_status_table(some))
        listed += len(some)
    if not listed:
        stdout.print("No loop is active." if out_of else "The journal has no loops yet.")
    if out_of > listed:
        stdout.print(f"--all also lists the {counted(out_of - listed, 'loop')} that ended.", style="dim")


def _status_table(loops: Sequence[View]) -> Table:
    """Several lines a loop, so that whole ids fit a terminal of 80 columns."""
    table = plain_table("Loop, id, trace", "Status", "Progress", ">Used")
    widest = max(cell_len(loop[key] or "") for loop in loops for key in ("orchestratorId", "loopId", "traceId"))
    table.columns[0].width = min(widest, max(_TRACE_ID_LENGTH, stdout.width - _OTHER_COLUMNS_WIDTH))
    table.columns[1].no_wrap = table.columns[3].no_wrap = True
    for loop in loops:
        ids = dict.fromkeys(each for each in (loop["loopId"], loop["traceId"]) if each)
        used = [counted(loop["totalTokens"], "token"), dollars(loop["costUsd"], "") + _estimate_note(loop)]
        table.add_row(
            _lines(plain(loop["orchestratorId"], "bold"), *(plain(each, "dim") for each in ids)),
            _lines(_status(loop), plain(_duration(loop["duration"]), "dim")),
            _lines(plain(_work_done(loop)), plain(_how_it_goes(loop)), _verdict(loop)),
            _lines(*map(plain, used)),
        )
    return table


def print_metrics(loop: View) -> None:
    unit = _unit(loop)
    mean = loop["avgTokensPerIteration"]
    excerpt = (loop["verdicts"] and loop["verdicts"][-1]["excerpt"]) or {}
    judgement = [success_words(loop["success"]), stop_words(loop["stopWasRight"])]
    rows = {
        "Loop": plain(loop["orchestratorId"], "bold"),
        "Id": loop["loopId"],
        "Inside": loop["parentLoopId"],
        "Trace": loop["traceId"],
        "User": loop["user"],
        "Conversation": loop["conversation"],
        "Status": _status(loop),
        "Cut off by": loop["cutOffBy"] and f"{loop['cutOffBy']}, in a loop around it",
        "Verdict": _verdict(loop),
        "Why": loop["message"],
        "Evidence": loop["verdicts"] and _evidence(loop["verdicts"][-1]["evidence"]),
        **{label.title(): text for label, text in excerpt.items()},
        "Outcome": ", and ".join(filter(None, judgement)),
        "Blind spots": ", ".join(loop["blindSpots"]),
        **(_agent_rows(loop) if loop["isAgent"] else _iteration_rows(loop)),
        "Refused calls": loop["refusals"] and f"{loop['refusals']:,}",
        "Would refuse": loop["observedRefusals"] and counted(loop["observedRefusals"], "call"),
        "Tokens": f"{loop['totalTokens']:,}" + (f" ({mean:,.0f} per {unit})" if mean else ""),
        "Cost": dollars(loop["costUsd"]) + _estimate_note(loop),
        "After the stop": loop["savedSteps"] is not None and _spent_after_stop(loop),
        "Started": _clock(datetime.fromisoformat(loop["startedAt"].replace("Z", "+00:00")).timestamp()),
        "Duration": _duration(loop["duration"]),
        "Throughput": loop["throughput"] is not None and f"{loop['throughput']:,.2f} {unit}s a minute",
        "Inner loops": loop["innerLoopCount"] and f"{loop['innerLoopCount']:,}",
    }
    facts = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for label, value in rows.items():
        if value:
            facts.add_row(label, value if isinstance(value, Text) else plain(value))
    stdout.print(facts)
    if loop["trajectory"]:
        stdout.print()
        _print_trajectory(loop)
    if loop["verdicts"] and (change := loop["verdicts"][-1]["change"]):
        say()
        stdout.print(plain(f"Was this wrong? {change['how']}", "dim"))
        for line in change["text"].split("\n"):
            say(line)


def print_tree(graph: Sequence[View]) -> None:
    if not graph:
        stdout.print("The journal has no loops yet.")
    nodes = {tuple(node["path"]): node for node in graph}

    def draw(tree: Tree, node: View) -> None:
        for worker in node["workers"]:
            namesake = None if worker["path"] else nodes.get((worker["workerId"],))
            note = "its workers are listed elsewhere" if namesake and namesake["workers"] else ""
            branch = tree.add(_node(worker["workerId"], worker, after=note))
            if worker["path"]:
                draw(branch, nodes[tuple(worker["path"])])

    for node in graph:
        if len(node["path"]) == 1:
            label = _node(node["orchestratorId"], node, before=counted(node["loopCount"], "loop"))
            draw(root := Tree(label, guide_style="dim"), node)
            stdout.print(root)


def print_history(records: Iterable[tuple[Record, str | None]]) -> None:
    table = plain_table("Time", "Loop", "Event", "What")
    table.columns[0].no_wrap = table.columns[2].no_wrap = True
    for record, name in records:
        name = name or record.loop_name or ""
        style = _action_style(record.action, record.reason) if record.event == "decision" else ""
        loop = Text.assemble(plain(name), " " if name else "", plain(record.loop_id[: 8 if name else None], "dim"))
        table.add_row(plain(_clock(record.time), "dim"), loop, plain(record.event), plain(describe(record), style))
    stdout.print(table if table.rows else "The journal has no events yet.")


def _unit(view: View) -> str:
    return "step" if view["countsSteps"] or view.get("isAgent") else "iteration"


def _measure(loop: View) -> str:
    return "score" if loop["higherIsBetter"] else "error"


def _status(loop: View) -> Text:
    if loop["cutOffBy"]:
        return plain("cut off", "red")
    return plain(loop["status"], _STATUS_STYLES.get(loop["status"], ""))


def _estimate_note(loop: View) -> str:
    return " (estimate)" if loop["isEstimated"] else ""


def _work_done(view: View) -> str:
    return counted(view["totalIterations"], _unit(view))


def _how_it_goes(loop: View) -> str:
    if loop["isAgent"]:
        troubles = {"failed": loop["failedSteps"], "refused": loop["refusals"]}
        facts = [f"{count:,} {word}" for word, count in troubles.items() if count]
        return ", ".join([*facts, *(f"last {tool}" for tool in loop["lastTools"][-1:])])
    if loop["value"] is None:
        return ""
    return f"{_measure(loop)} {number_words(loop['value'])}" + (f", {loop['state']}" if _has_trend(loop) else "")


def _has_trend(view: View) -> bool:
    return view["value"] is not None and view["state"] not in (None, "INIT")


def _agent_rows(loop: View) -> dict[str, object]:
    failed = loop["failedSteps"]
    return {
        "Steps": f"{loop['totalSteps']:,}" + (f" ({failed:,} with an error)" if failed else ""),
        "Tool calls": f"{loop['toolCalls']:,}",
    }


def _iteration_rows(loop: View) -> dict[str, object]:
    succeeded, failed, timed_out = loop["successCount"], loop["failureCount"], loop["timeoutCount"]
    count, best = loop["totalIterations"], loop["bestIteration"]
    where = f"iteration {best}" if best else "the start"
    return {
        "State": _has_trend(loop) and loop["state"],
        "Best": best is not None and f"{_measure(loop)} {number_words(loop['bestValue'])}, at {where}",
        "Best output": loop["bestOutputRef"],
        "Iterations": f"{count:,} ({succeeded:,} succeeded, {failed:,} failed, {timed_out:,} timed out)",
        "Steps": loop["totalSteps"] and f"{loop['totalSteps']:,}",
        "Success rate": loop["successRate"] is not None and percent(succeeded, count),
    }


def _spent_after_stop(loop: View) -> str:
    spent = [
        counted(loop["savedSteps"], "step"),
        counted(loop["savedTokens"], "token"),
        dollars(loop["savedCostUsd"], ""),
    ]
    return ", ".join(filter(None, spent))


def _print_trajectory(loop: View) -> None:
    unit, measure = _unit(loop), _measure(loop)
    points = loop["trajectory"][-_SHOWN_POINTS:]
    marks = {each["iterationNum"]: _verdict(each) for each in loop["verdicts"] if each["decision"]}
    columns: dict[str, list[object]] = {
        f">{unit.title()}": [str(point["iterationNum"]) for point in points],
        f">{measure.title()}": ["" if point["value"] is None else number_words(point["value"]) for point in points],
        "State": [_has_trend(point) and point["state"] for point in points],
        "Status": [not (loop["isAgent"] and point["status"] == "success") and point["status"] for point in points],
        "Worker": [point["workerId"] for point in points],
        "Tools": [", ".join(point["tools"]) for point in points],
        ">Tokens": [point["tokensUsed"] and f"{point['tokensUsed']:,}" for point in points],
        "Error message": [point["error"] for point in points],
    }
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    table = plain_table(*columns, "")
    for point, *cells in zip(points, *columns.values(), strict=True):
        number = point["iterationNum"]
        notes = [plain("best", "green") if number == loop["bestIteration"] else None, marks.get(number)]
        table.add_row(*(plain(cell or "") for cell in cells), Text(", ").join(note for note in notes if note))
    stdout.print(table)
    if loop["totalIterations"] > len(points):
        stdout.print(f"These are the last {len(points)}. --json gives up to 1,000.", style="dim")


def _lines(*lines: Text) -> Text:
    return Text("\n").join(line for line in lines if line)


def _verdict(view: View) -> Text:
    words = verdict_words(view["decision"], view["reason"], enforced=view["enforced"])
    return plain(words, _action_style(view["decision"], view["reason"]))


def _action_style(action: str | None, reason: str | None) -> str:
    return "green" if reason == "target_met" else ACTION_STYLES.get(action or "", "")


def _evidence(evidence: Mapping[str, object]) -> str:
    return ", ".join(
        f"{key} {number_words(value)}" if type(value) is float else f"{key} {value}" for key, value in evidence.items()
    )


def _node(name: str, share: View, *, before: str = "", after: str = "") -> Text:
    facts = [
        before,
        _work_done(share),
        f"{share['unsuccessfulCount']:,} unsuccessful" if share["unsuccessfulCount"] else "",
        counted(share["totalTokens"], "token") if share["totalTokens"] else "",
        dollars(share["costUsd"], ""),
        after,
    ]
    return Text.assemble(plain(name, "bold"), "  ", (", ".join(fact for fact in facts if fact), "dim"))


def _duration(milliseconds: float) -> str:
    if milliseconds < 59_950:
        return f"{milliseconds:.0f}ms" if milliseconds < 1000 else f"{milliseconds / 1000:.1f}s"
    minutes, seconds = divmod(round(milliseconds / 1000), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{days}d{hours:02}h" if days else f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s"


def _clock(seconds: float) -> str:
    """In the user's time zone."""
    return datetime.fromtimestamp(seconds).strftime("%Y-%m-%d %H:%M:%S")
