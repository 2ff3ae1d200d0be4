"""`loopguard tune --false-stop-rate`."""

from collections.abc import Iterator, Sequence

from ...._core.policy import Policy
from ...._core.words import counted, percent
from ...._journal.runs import finished_runs
from ...output import fail, print_json, say, warn
from ...replay.cli import showing_progress
from ..policy_text import Table, TunedPolicy
from ..runs import read_runs
from .cases import Sample
from .guards import Figures, successes_needed
from .scoring import FOLDS
from .tuning import AgentTuning, tuned_settings

_NO_RUNS = (
    "There is no finished agent run in these files, so there is nothing to tune. Record some with LOOPGUARD_JOURNAL "
    "set and LOOPGUARD_MODE=observe. To tune loops that have a score, leave out --false-stop-rate."
)
_LEFT_OUT = {
    "no_outcome": "have no outcome. Set loopguard.success on each run's span, or use `loopguard feedback`",
    "incomplete": "lack steps or their features, as in a journal from before version 0.2",
    "enforced": (
        "were recorded while stops were enforced, so those that finished are no fair sample. Record with "
        "LOOPGUARD_MODE=observe, or set unenforced_share"
    ),
    "cut_short": "were cut short by a hard limit or by hand, so the promise says nothing of runs like them",
}


def tune_agents(files: Sequence[str], policy: Policy, current: Table, rate: float, as_json: bool) -> TunedPolicy:
    samples: dict[str | None, Sample] = {}
    with showing_progress() as progress:
        for run in read_runs(files, policy, finished_runs, progress):
            if run.name not in samples:  # also of a loop that is no agent, so that its name is known
                samples[run.name] = Sample(run.name, policy._for(run.name))
            if run.is_agent and run.steps:
                samples[run.name].add(run)
        in_order = sorted(samples.values(), key=lambda sample: sample.name or "")
        tunings = [AgentTuning(sample, rate, progress) for sample in in_order if sample.runs]
    if not tunings:
        fail(_NO_RUNS)
    for tuning in tunings:
        sample = tuning.sample
        for cause, count in sample.left_out.items():
            warn(f"{tuning.title}: left out {count:,} of {counted(sample.runs, 'run')}. They {_LEFT_OUT[cause]}.")
        if sample.has_other_policy:
            warn(f"{tuning.title}: these runs were recorded under a tuned policy. Give that file as --policy.")
        print_json(tuning.to_dict()) if as_json else _show(tuning)
    if not as_json and any(tuning.trade_offs for tuning in tunings):
        say(
            f"Each run is judged by a rule that was chosen without it ({FOLDS}-fold cross-validation). "
            "What loosened detectors still save is not counted."
        )
    notes = [note for tuning in tunings for note in _file_notes(tuning)]
    return TunedPolicy(tuned_settings(current, tunings, samples), f"with --false-stop-rate {rate:g}", notes)


def _show(tuning: AgentTuning) -> None:
    def show_row(label: str, stopped: str, saved: str, style: str = "") -> None:
        say(f"  {label:20}{stopped:>25}{saved:>26}".rstrip(), style)

    def show_figures(label: str, figures: Figures, style: str = "") -> None:
        stopped = f"{percent(figures.false_stops, figures.successes)} ({figures.false_stops:,})"
        show_row(label, stopped, percent(figures.saved_steps, figures.failed_steps), style)

    say(_heading(tuning), "bold")
    if tuning.sample.cases:
        show_row("", "successful runs stopped", "failed runs' steps saved", "dim")
        show_figures("current policy", tuning.current)
    for rate, (tuned, cap) in tuning.trade_offs.items():
        words = _rate_words(rate)
        if tuned is None or cap is None:
            show_row(f"tuned for {words}", f"takes {successes_needed(rate):,} successes", "", "dim")
        else:
            show_figures(f"tuned for {words}", tuned, "bold" if rate == tuning.rate else "")
            show_figures(f"step cap for {words}", cap)
    for sentence in _describe_outcome(tuning):
        say(f"  {sentence}")
    say()


def _file_notes(tuning: AgentTuning) -> Iterator[str]:
    yield f"{_heading(tuning)}. {' '.join(_describe_outcome(tuning))}"
    if tuning.outcome == "tuned" and (tuned := tuning.trade_offs[tuning.rate].tuned):
        yield f"Before: {_describe_figures(tuning.current)}. Now, cross-validated: {_describe_figures(tuned)}."


def _heading(tuning: AgentTuning) -> str:
    sample, outcomes = tuning.sample, f"{tuning.current.successes:,} succeeded, {tuning.failures:,} failed"
    left_out = f", {sample.left_out.total():,} left out" if sample.left_out else ""
    return f"{tuning.title}: {counted(sample.runs, 'run')} ({outcomes}{left_out})"


def _describe_outcome(tuning: AgentTuning) -> Iterator[str]:
    rate, successes = _rate_words(tuning.rate), tuning.current.successes
    fixed = ", ".join(f"{reason} {count:,}" for reason, count in tuning.fixed_stops().items())
    if tuning.outcome == "too_little_data":
        needed = successes_needed(tuning.rate)
        yield (
            f"Kept as it is, and nothing is promised: too little data. A rate of {rate} takes "
            f"{counted(needed, 'successful run')}, which is {needed - successes:,} more."
        )
    elif tuning.outcome == "no_promise":
        yield (
            f"Kept as it is, and nothing is promised: limits that tune leaves alone stop too many of the {successes:,} "
            f"successful runs ({fixed}). Raise them, or ask for a higher rate."
        )
    else:
        yield f"Tuned to stop at most {rate} of the runs that would have succeeded, on average, in runs like these."
        yield from _describe_changes(tuning.settings)
        if fixed:
            yield f"That includes the successful runs stopped by limits that tune leaves alone ({fixed})."
    if tuning.suggested_budget:
        limits = " and ".join(f"{key} = {value}" for key, value in tuning.suggested_budget.items())
        yield f"Suggested budget, not applied: {limits}. That is about 1.5 times the most that a successful run used."


def _describe_changes(settings: Table) -> Iterator[str]:
    risk = settings["risk"]
    if "stop_at" in risk:
        yield f"A risk score warns at {risk['warn_at']} and stops at {risk['stop_at']}."
    elif "stop_after" in risk:
        yield f"A run stops after {risk['stop_after']:,} steps, since no risk score saved more than that."
    else:
        yield "No rule is added, since none saved more steps within that rate."
    if "detectors" in settings:
        yield f"Loosened to let successful runs through: {', '.join(settings['detectors'])}."
    if "budget" in settings:
        yield f"max_steps is raised to {settings['budget']['max_steps']}, since successful runs reached the default."


def _describe_figures(figures: Figures) -> str:
    stopped, saved = percent(figures.false_stops, figures.successes), percent(figures.saved_steps, figures.failed_steps)
    return f"{stopped} of successful runs stopped, {saved} of failed runs' steps saved"


def _rate_words(rate: float) -> str:
    return f"{100 * rate:.4g}%"
