"""The report's words and tables, for the terminal and the page alike."""

from typing import NamedTuple

from ..._core.words import counted, dollars, listed, percent
from ..loop_views import View
from ..words import judge_words, quota_words
from .next_steps import saving_words

_MAX_AGENTS = 40
_OUTCOMES = {"stopped": "stop", "would_stop": "would stop", "target_met": "target met", "warned": "warned"}


class Section(NamedTuple):
    title: str
    headings: list[str]
    """One that starts with > is that of a column of numbers."""
    rows: list[list[str]]
    """A row whose first cell starts with spaces belongs to the one before."""
    note: str = ""


def summary(report: View) -> list[str]:
    loops, observed, enforced = report["loops"], report["observed_stops"], report["enforced_stops"]
    cost = "" if report["cost_usd"] is None else f" and {dollars(report['cost_usd'])}"
    since = f" since {report['since'][:16].replace('T', ' ')} UTC" if report["since"] else ""
    lines = [f"{counted(loops, 'loop')}{since} used {counted(report['tokens'], 'token')}{cost}."]
    estimates = [counted(report["estimated_tokens"], "token")] if report["estimated_tokens"] else []
    if estimates := estimates + ([dollars(report["estimated_cost_usd"])] if report["estimated_cost_usd"] else []):
        lines.append(f"Estimated, for lack of counts or a price: {' and '.join(estimates)} of that.")
    if report["judge"]["calls"]:
        lines.append(judge_words(**report["judge"]))
    if observed:
        lines.append(
            f"The guard would have stopped {observed:,} ({percent(observed, loops)}). "
            f"After that point they spent {saving_words(report)}."
        )
    if enforced:
        lines.append(f"It stopped {enforced:,} ({percent(enforced, loops)}). What that saved is not known.")
    if report["stopped"]:
        wrong, unchecked = report["wrong_stops"], report["unchecked_stops"]
        lines.append(f"Stops known to be wrong: {wrong:,}. Stops that nobody has judged: {unchecked:,}.")
    if known := report["succeeded"] + report["failed"]:
        lines.append(f"Of the {counted(known, 'loop')} whose outcome is known, {report['succeeded']:,} succeeded.")
    if report["turned_away"]:
        lines.append(f"Quotas turned away {counted(report['turned_away'], 'run')}.")
    if report["refusals"]:
        lines.append(f"It refused {counted(report['refusals'], 'tool call')}.")
    if report["observed_refusals"]:
        lines.append(f"It would have refused {counted(report['observed_refusals'], 'tool call')}.")
    return lines + list(report["drift"])


def sections(report: View) -> list[Section]:
    found = (make(report) for make in (_stops, _savings, _repeated, _costliest, _quotas, _blind_spots))
    return [each for each in found if each.rows]


def _repeated(report: View) -> Section:
    rows = [[each["name"].strip(), each["call"], each["result"]] for each in report["repeated"]]
    return Section("What the latest stopped loops repeated", ["Loop", "Call", "Result"], rows)


def _by_agent_and_reason(agents: list[View]) -> list[tuple[str, View]]:
    return [
        row
        for agent in agents[:_MAX_AGENTS]
        for row in [(agent["name"].strip(), agent), *((f"  {each['reason']}", each) for each in agent["reasons"])]
    ]


def _left_out(agents: list[View]) -> str:
    return f"These are the first {_MAX_AGENTS} of {len(agents):,}. --json has all." if len(agents) > _MAX_AGENTS else ""


def _stops(report: View) -> Section:
    rows = [
        [
            label,
            f"{each['loops']:,}" if "name" in each else "",
            *(f"{each[key]:,}" for key in ("enforced_stops", "observed_stops", "wrong_stops")),
            *([f"{each['tokens']:,}", dollars(each["cost_usd"], "-")] if "name" in each else ["", ""]),
        ]
        for label, each in _by_agent_and_reason(report["agents"])
    ]
    headings = ["Agent and reason", ">Runs", ">Stopped", ">Would stop", ">Wrong", ">Tokens", ">Cost"]
    return Section("Stops", headings, rows, _left_out(report["agents"]))


def _savings(report: View) -> Section:
    agents = [each for each in report["agents"] if each["observed_stops"]]
    amounts = ["iteration"] * bool(report["saved_iterations"]) + ["step", "token"]
    rows = [
        [label, *(f"{each[f'saved_{noun}s']:,}" for noun in amounts), dollars(each["saved_cost_usd"], "-")]
        for label, each in _by_agent_and_reason(agents)
        if each["observed_stops"]
    ]
    headings = ["Agent and reason", *(f">{noun.title()}s" for noun in amounts), ">Cost"]
    note = "This includes the runs whose stop was wrong." if report["wrong_stops"] else ""
    return Section("Spent after a would-be stop", headings, rows, f"{note} {_left_out(agents)}".strip())


def _costliest(report: View) -> Section:
    rows = [
        [
            loop["name"].strip(),
            loop["loop_id"],
            f"{loop['tokens']:,}",
            dollars(loop["cost_usd"], "-"),
            ": ".join(filter(None, [_OUTCOMES.get(loop["outcome"]), loop["reason"]])),
        ]
        for loop in report["costliest"]
    ]
    return Section("Costliest loops", ["Loop", "Id", ">Tokens", ">Cost", "Verdict"], rows)


def _quotas(report: View) -> Section:
    rows = [
        [
            each["quota"].strip(),
            each["key"] or ("whoever used most" if each["is_key_hidden"] else ""),
            *(
                ["nothing since it renewed", "", ""]
                if each["has_renewed"]
                else [
                    f"at least {quota_words(each['used'], each['limit'], each['unit'])}",
                    f"{each['stops']:,}",
                    each["renews"][:16].replace("T", " ") + " UTC" if each["renews"] else "never",
                ]
            ),
        ]
        for each in report["quotas"]
    ]
    note = "The keys that used most. Use is recorded at each tenth of the limit, and loopguard quotas is exact."
    if any(each["is_key_hidden"] for each in report["quotas"]):
        note += " To record who they are, set journal_identity = true in the policy."
    return Section("Quotas", ["Quota", "For", "Used", ">Used up", "Renews"], rows, note)


def _blind_spots(report: View) -> Section:
    rows = [[spot["code"], f"{spot['loops']:,}", listed(spot["agents"], most=5)] for spot in report["blind_spots"]]
    return Section("Blind spots", ["What the guard could not see", ">Loops", "Agents"], rows)
