"""What to do next, from what a report found."""

from collections.abc import Iterator

from ..._core.words import counted, dollars, listed
from ..loop_views import View

# With fewer successful runs than this, a false-stop rate of 2% cannot be told from a higher one.
_SUCCESSES_FOR_TWO_PERCENT = 49
_MAX_NAMED = 3


def next_steps(report: View) -> list[str]:
    if not report["loops"]:
        cure = "Give an earlier --since." if report["since"] else "Run your agent with LOOPGUARD_JOURNAL set."
        return [f"There are no loops to report on. {cure}"]
    steps = [
        *_see_more(report),
        *_mend_wrong_stops(report),
        *_learn_outcomes(report),
        *_enforce(report),
        *_tune(report),
    ]
    if not report["stopped"]:
        steps.append("No loop was stopped. Set max_cost_usd or max_tokens above what the costliest good run needs.")
    return steps or ["Nothing needs changing."]


def saving_words(counts: View) -> str:
    """What was spent after would-be stops."""
    amounts = [
        counted(counts[f"saved_{noun}s"], noun) for noun in ("iteration", "step", "token") if counts[f"saved_{noun}s"]
    ]
    amounts += [dollars(counts["saved_cost_usd"])] if counts["saved_cost_usd"] else []
    return listed(amounts) or "nothing"


def _see_more(report: View) -> Iterator[str]:
    if spots := report["blind_spots"]:
        codes = listed([spot["code"] for spot in spots])
        yield f"Cure the blind spots first ({codes}). The guard logged the cure for each when it first met it."
    if report["tokens"] and report["cost_usd"] is None:
        yield "No call had a price. Put prices in the policy to see dollars."
    if report["drift"]:
        yield "Recent runs differ from those that the policy was tuned on. Run `loopguard tune` again."


def _mend_wrong_stops(report: View) -> Iterator[str]:
    wrong = [(agent, reason) for agent in report["agents"] for reason in _too_strict(agent)]
    for agent, reason in sorted(wrong, key=lambda each: -each[1]["wrong_stops"])[:_MAX_NAMED]:
        count = reason["wrong_stops"]
        yield (
            f"Loosen {reason['reason']} for {agent['name']}: {count:,} of its {counted(reason['stopped'], 'stop')} "
            f"{'was' if count == 1 else 'were'} wrong. `loopguard metrics ID` shows the change for each stop, "
            "or `loopguard tune --false-stop-rate` can do it for you."
        )


def _too_strict(agent: View) -> list[View]:
    """A tuned rule was allowed a few wrong stops. If it makes more, that shows as drift."""
    return [each for each in agent["reasons"] if each["wrong_stops"] and each["reason"] != "risk"]


def _learn_outcomes(report: View) -> Iterator[str]:
    if unchecked := report["unchecked_stops"]:
        yield (
            f"Check the {counted(unchecked, 'stop')} that nobody has judged, starting with "
            f"{listed(report['stops_to_check'])}. Look with `loopguard metrics ID`, and answer with "
            "`loopguard feedback ID --right` or `--wrong`. "
            "If a program of yours knows how a run came out, it can call `feedback(id, success=...)`, "
            "and wrong ones are then found for you."
        )


def _enforce(report: View) -> Iterator[str]:
    ready = [
        agent
        for agent in report["agents"]
        if agent["observed_stops"] and not _too_strict(agent) and not agent["unchecked_stops"]
    ]
    for agent in ready[:_MAX_NAMED]:
        yield (
            f'Set mode = "enforce" for {agent["name"]}: of {counted(agent["observed_stops"], "would-be stop")}, '
            f"{agent['wrong_stops'] or 'none'} {'were' if agent['wrong_stops'] > 1 else 'was'} wrong, "
            f"and {saving_words(agent)} went after them."
        )


def _tune(report: View) -> Iterator[str]:
    names = [
        each["name"] for each in report["agents"] if each["succeeded"] >= _SUCCESSES_FOR_TWO_PERCENT and each["failed"]
    ]
    if names and not report["drift"]:
        yield (
            f"There are enough runs with an outcome to tune {listed(names)}. "
            "Give `loopguard tune --false-stop-rate 0.02` the same files."
        )
