"""What each reason means, and what to do if it was wrong. The dashboard shows this, and docs/why.md is made from it."""

import csv
import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from .decision import Evidence, steps_in

Key = tuple[str, ...]
"""A setting of a policy file, after the tables that it is in."""

_EACH_TOOL = "tools.*"
_MAX_TOOLS_TEXT = 10_000


@dataclass(frozen=True, slots=True)
class Loosening:
    """Settings of a policy file that give a loop twice the room that it had."""

    table: str
    """Empty for the top of the file. A star stands for each tool of the evidence, and `a|b` for two tables."""
    keys: tuple[str, ...]
    measured: str
    """The key of the evidence that these settings limit."""
    least: float = 0
    """Twice the default, as a warning's evidence is still under the limit."""

    def settings(self, evidence: Evidence) -> dict[Key, float]:
        measured = evidence.get(self.measured)
        value = max(self.least, 2 * measured if isinstance(measured, int | float) else 0)
        if not 0 < value < 1e18:
            return {}
        value = float(f"{value:.2g}") if self.keys[0].endswith("_usd") else math.ceil(value)
        tables = (_tools_in(evidence) if part == "*" else part.split("|") for part in self.table.split(".") if part)
        return dict.fromkeys(itertools.product(*tables, self.keys), value)


@dataclass(frozen=True, slots=True, kw_only=True)
class Explanation:
    """In the texts, code stands between backticks."""

    meaning: str
    if_wrong: str
    loosening: Loosening | None = None
    loosenings_by_pattern: Mapping[str, Loosening] = field(default_factory=dict)
    """For the values of the evidence's `pattern` that other settings govern."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """Words for the keys of its evidence."""


_TREND_LABELS = {
    "value": "Latest value",
    "best_value": "Best value",
    "best_iteration": "Best iteration",
    "iterations_without_progress": "Iterations since the best",
}


def _setback(meaning: str) -> Explanation:
    return Explanation(
        meaning=meaning,
        if_wrong="Wait longer for a new best. `loopguard tune` can learn how long from your own loops.",
        loosening=Loosening("convergence", ("patience",), "iterations_without_progress", 10),
        labels=_TREND_LABELS,
    )


def _budget(key: str, unit: str) -> Explanation:
    return Explanation(
        meaning="The loop reached that limit of its budget.",
        if_wrong="Raise the limit. If the trace holds many separate jobs, give each a `loopguard.name`, "
        "and so a budget of its own.",
        loosening=Loosening("budget", (key,), "used"),
        labels={"used": f"{unit} used", "limit": "Limit"},
    )


EXPLANATIONS: Mapping[str, Explanation] = {
    "tool_repeat": Explanation(
        meaning="The agent made the same calls again and again, and got the same results.",
        if_wrong="Allow the tool more repeats. If it polls, wait 10 seconds between calls, which does not count as "
        "repeating. If only an id or a time in its result shows progress, give it `ToolPolicy(normalize=str)`.",
        loosening=Loosening(_EACH_TOOL, ("stop_after",), "repeats", 10),
        labels={"repeats": "Times in a row", "cycle_length": "Steps in each repeat"},
    ),
    "dead_end": Explanation(
        meaning="The agent varied its steps, but none of them brought anything new.",
        if_wrong="Allow the tool more tries. If the user had asked something new, set `loopguard.turn`, "
        "so that the count starts again.",
        loosening=Loosening(_EACH_TOOL, ("stop_after",), "steps", 40),
        loosenings_by_pattern={
            "lasting_failure": Loosening("detectors.long_stall", ("failure_stop_after",), "steps", 40),
            "long_stall": Loosening("detectors.long_stall", ("stop_after",), "count", 240),
        },
        labels={"count": "The stale count"},
    ),
    "semantic_oscillation": Explanation(
        meaning="The model kept saying the same thing in other words, or nothing, and called no tool.",
        if_wrong="Allow more such steps. If these were independent calls in one trace, set `loopguard.turn` on each, "
        "or capture their input messages.",
        loosening=Loosening("detectors.semantic_oscillation", ("stop_after",), "steps", 14),
        loosenings_by_pattern={
            "runaway_reply": Loosening("detectors.semantic_oscillation", ("runaway_stop_after",), "steps", 6)
        },
        labels={"similarity": "Likeness to earlier steps, from 0 to 1"},
    ),
    "token_velocity": Explanation(
        meaning="The tokens of each step grew exponentially. A single very large step only gets a warning.",
        if_wrong="Allow more steps of growth, or raise `growth_ratio`. For a single large step, raise `spike_ratio`.",
        loosening=Loosening("detectors.token_velocity", ("stop_after",), "growing_steps", 10),
        labels={
            "tokens": "Tokens in the last step",
            "baseline": "Tokens in a usual step",
            "growing_steps": "Steps of growth in a row",
        },
    ),
    "stagnation": Explanation(
        meaning="By the loop's own findings, confidence or reports of progress, its last rounds added nothing.",
        if_wrong="Allow more such rounds, or set `loopguard.progress` to true on a round that got somewhere.",
        loosening=Loosening("detectors.stagnation", ("stop_after",), "rounds", 8),
        labels={"rounds": "Rounds that added nothing"},
    ),
    "agent_loop": Explanation(
        meaning="An agent got stuck on the same job each time that it was run, or two agents kept handing the work "
        "back to each other with nothing new.",
        if_wrong="Look first at the stops of the agents inside this loop. The detectors judge the runs as they "
        "judge steps, so their thresholds allow more runs. If the user had asked something new, set `loopguard.turn`.",
        loosening=Loosening("detectors.tool_repeat|dead_end|semantic_oscillation", ("stop_after",), "runs", 40),
        labels={"other_agent": "Handed over with", "runs": "Runs"},
    ),
    "refused_calls": Explanation(
        meaning="The agent kept making calls that `check_call` refused.",
        if_wrong="Allow more refusals in a turn. If the calls should have run, raise the tool's `max_identical_calls`, "
        "or turn off `refuse_warned_calls`.",
        loosening=Loosening("", ("max_refusals",), "refusals", 10),
        labels={"tool": "Tool last refused", "refusals": "Refusals in this turn"},
    ),
    "risk": Explanation(
        meaning="The run looks like those that failed, among the runs that `loopguard tune` learnt from. "
        "The evidence names what weighed most.",
        if_wrong="Mark the stop as wrong, and run `loopguard tune` again, perhaps with a lower `--false-stop-rate`. "
        "By hand, raise `stop_at` or `stop_after` in the `risk` table that it wrote, which gives up its promise.",
        labels={
            "score": "Risk score",
            "stop_at": "Score at which it stops",
            "stop_after": "Most steps allowed",
            "features": "What weighed most",
        },
    ),
    "judged_stuck": Explanation(
        meaning="The judge found the agent stuck, and a few steps after its advice it found the same.",
        if_wrong="Check the judge's model with `loopguard doctor`, and use a more capable one. To leave one agent to "
        "the rules alone, set `judge.max_calls_per_loop = 0` in its override.",
        labels={"stuck": "The judge's probability"},
    ),
    "target_met": Explanation(
        meaning="The result is good enough. An error signal's target is 0 unless you set another.",
        if_wrong="Set `loopguard.target` to the value that you need.",
        labels={"value": "Value reached"},
    ),
    "stalled": _setback("Several iterations in a row brought no new best."),
    "oscillating": _setback("The value swung up and down, and reached no new best."),
    "diverging": Explanation(
        meaning="The value is far worse than its best, and is not coming back.",
        if_wrong="Wait longer for it to come back. The smaller of `patience` and `divergence_patience` applies.",
        loosening=Loosening("convergence", ("patience", "divergence_patience"), "iterations_without_progress", 10),
        labels=_TREND_LABELS,
    ),
    "max_iterations": _budget("max_iterations", "Iterations"),
    "max_steps": _budget("max_steps", "Steps"),
    "max_tokens": _budget("max_tokens", "Input and output tokens"),
    "max_cost_usd": _budget("max_cost_usd", "US dollars"),
    "max_seconds": _budget("max_seconds", "Seconds"),
    "quota": Explanation(
        meaning="All the loops of a user, a conversation or the service have together used up a quota, or nearly. "
        "The stop lapses when the quota renews.",
        if_wrong="Raise the limit of that entry in `[[quotas]]`. To grant more only this once, resume the loop with "
        "an extra amount, as in `resume(trace_id, extra_cost_usd=1)`.",
        labels={"unit": "Counted in"},
    ),
    "manual": Explanation(
        meaning="Someone stopped the loop: with `stop()`, with `loopguard stop` or in the dashboard.",
        if_wrong="`resume()` lifts the stop and keeps the loop's totals. `reset()` starts the loop afresh.",
    ),
    "needs_human": Explanation(
        meaning="`loopguard run` handed the work to a person: the agent asked for one, or its success could not be "
        "confirmed.",
        if_wrong="Do what the message says. To go on when the agent asks, take `needs-human` out of `handback.on` "
        "in `loop.toml`.",
    ),
    "verify_failed": Explanation(
        meaning="The checks of `loopguard run` failed twice in a row.",
        if_wrong="Take `verify-failed-twice` out of `handback.on` in `loop.toml`.",
    ),
    "learn_failed": Explanation(
        meaning="The learn command of `loopguard run` failed twice in a row.",
        if_wrong="Mend that command. Its output is in `memory.trace_file`, if `loop.toml` names one.",
    ),
    "usage_unknown": Explanation(
        meaning="The only limits of `loopguard run` were on tokens or cost, and the agent reported neither.",
        if_wrong="Have the agent print its usage, or set `trigger.max_iterations` in `loop.toml`.",
    ),
    "interrupted": Explanation(
        meaning="`loopguard run` was ended by Ctrl-C, SIGTERM or a closed terminal.",
        if_wrong="Run it again.",
    ),
}

_OWN_DETECTOR = Explanation(
    meaning="This reason is not one of the guard's own. It comes from a detector or a program of yours.",
    if_wrong="Change the code that gave it.",
)
_SHARED_LABELS = {
    "pattern": "What it saw",
    "first_step": "Began at step",
    "steps": "Number of steps",
    "step_numbers": "Steps",
}
PATTERNS: Mapping[str, str] = {
    "same_failure": "tries that failed as earlier ones had",
    # Only journals of release 0.2.0 have the next three.
    "reworded_search": "one search, reworded, that found nothing",
    "found_nothing": "different requests that found nothing",
    "same_answer": "different requests that got an old answer",
    "nothing_new": "steps that brought nothing new",
    "lasting_failure": "one call that kept failing in one way, despite other work",
    "long_stall": "a very long run of steps with no end in sight",
    "runaway_reply": "replies that repeat one passage over and over",
    "no_progress": "rounds that reported no progress",
    "overlapping_findings": "findings that repeat earlier ones",
    "level_confidence": "confidence that has stopped moving",
}
_FEATURES: Mapping[str, str] = {
    "steps": "the number of steps",
    "calls": "the number of tool calls",
    "errors": "failed calls",
    "changes": "calls that changed something",
    "characters_written": "how much it wrote",
    "characters_read": "how much it read",
    "stale_arguments": "arguments like earlier ones",
    "stale_result": "results like earlier ones",
    "stale_thought": "thoughts like earlier ones",
    "stale_steps": "steps that brought nothing new",
}


def explanation_of(reason: str) -> Explanation:
    return EXPLANATIONS.get(reason, _OWN_DETECTOR)


def evidence_in_words(reason: str, evidence: Evidence) -> list[tuple[str, float | str]]:
    """A label and a value for each key. A key that is not known here is spelled out."""
    labels = {**_SHARED_LABELS, **explanation_of(reason).labels}
    return [
        (labels.get(key) or _spelled_out(key), _value_in_words(key, value))
        for key, value in evidence.items()
        if key != "first_step" or not steps_in(evidence)  # which say it already
    ]


def settings_for(reason: str, evidence: Evidence) -> dict[Key, float]:
    """Those under which the loop would have gone on. There may be none."""
    explanation = explanation_of(reason)
    loosening = explanation.loosenings_by_pattern.get(str(evidence.get("pattern")), explanation.loosening)
    return loosening.settings(evidence) if loosening else {}


def _tools_in(evidence: Evidence) -> list[str]:
    rows = csv.reader(str(evidence.get("tools", ""))[:_MAX_TOOLS_TEXT].splitlines(), skipinitialspace=True)
    return [name for row in rows for name in row if name not in ("", "...")]


def _spelled_out(key: str) -> str:
    words = re.sub(r"(?<=[a-z])[A-Z](?=[a-z])", lambda match: f" {match[0].lower()}", key).replace("_", " ")
    return words[:1].upper() + re.sub(r" usd$", " in US dollars", words[1:])


def _value_in_words(key: str, value: bool | float | str) -> float | str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if key == "pattern" and isinstance(value, str):
        return PATTERNS.get(value, value.replace("_", " "))
    if key == "features" and isinstance(value, str):
        names = (name.strip() for name in value.split(","))
        return ", ".join(_FEATURES.get(name, name.replace("_", " ")) for name in names) or "nothing in particular"
    if key == "step_numbers" and steps_in({key: value}):
        return str(value).replace(",", ", ").replace("-", " to ")
    return value
