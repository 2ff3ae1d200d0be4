"""`loopguard tune --false-stop-rate`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from rich.progress import Progress

from ...._core.policy import Policy
from ...._core.words import percent
from ...._journal.runs import FinishedRun, finished_runs
from ...output import fail, print_json, say, stderr, warn
from ...replay.cli import showing_progress
from ...report.inputs import open_inputs
from ..live_verdicts import RecordedStops
from ..policy_text import Table, TunedPolicy
from . import wording
from .cases import Sample
from .guards import Figures, successes_needed
from .scoring import FOLDS
from .settings import tuned_settings
from .tuning import AgentTuning, gather, tune_agent

_RUNS_BETWEEN_REPORTS = 1000
_NO_RUNS = (
    "There is no finished agent run in these files, so there is nothing to tune. Record some with LOOPGUARD_JOURNAL "
    "set and LOOPGUARD_MODE=observe. To tune loops that have a score, leave out --false-stop-rate."
)


def tune_agents(files: Sequence[str], policy: Policy, current: Table, rate: float, *, as_json: bool) -> TunedPolicy:
    samples = _read(files, policy)
    tunings = _tune({name: sample for name, sample in samples.items() if sample.runs}, rate)
    if not tunings:
        fail(_NO_RUNS)
    for tuning in tunings:
        for message in wording.warnings(tuning):
            warn(message)
        if as_json:
            print_json(tuning.to_dict())
        else:
            _show(tuning)
    if not as_json and any(tuning.trade_offs for tuning in tunings):
        say(
            f"Each run is judged by a rule that was chosen without it ({FOLDS}-fold cross-validation). "
            "What loosened detectors still save is not counted."
        )
    notes = [note for tuning in tunings for note in wording.file_notes(tuning)]
    return TunedPolicy(tuned_settings(current, tunings, samples), f"with --false-stop-rate {rate:g}", notes)


def _read(files: Sequence[str], policy: Policy) -> dict[str | None, Sample]:
    with showing_progress() as progress:
        stops = RecordedStops()
        inputs = open_inputs(files, policy, progress, stops.note)

        def runs() -> Iterator[FinishedRun]:
            for count, run in enumerate(finished_runs(inputs.journal), 1):
                if count % _RUNS_BETWEEN_REPORTS == 0:
                    progress(f"Measuring runs: {count:,}")
                yield stops.restore(run)

        with contextlib.closing(inputs.journal):
            samples = gather(runs(), policy)
    for message in inputs.warnings:
        warn(message)
    return samples


def _tune(samples: Mapping[str | None, Sample], rate: float) -> list[AgentTuning]:
    tunings = []
    with Progress(console=stderr, transient=True, disable=not stderr.is_terminal) as bar:
        task = bar.add_task("Tuning", total=sum(sample.runs for sample in samples.values()))
        for name in sorted(samples, key=lambda name: name or ""):

            def advance(share: float, runs: int = samples[name].runs) -> None:
                bar.advance(task, share * runs)

            tunings.append(tune_agent(name, samples[name], rate, advance))
    return tunings


def _show(tuning: AgentTuning) -> None:
    def show_row(label: str, stopped: str, saved: str, style: str = "") -> None:
        say(f"  {label:20}{stopped:>25}{saved:>26}".rstrip(), style)

    def show_figures(label: str, figures: Figures, style: str = "") -> None:
        stopped = f"{percent(figures.false_stops, figures.successes)} ({figures.false_stops:,})"
        show_row(label, stopped, percent(figures.saved_steps, figures.failed_steps), style)

    say(wording.title(tuning), "bold")
    if tuning.current.successes or tuning.failures:
        show_row("", "successful runs stopped", "failed runs' steps saved", "dim")
        show_figures("current policy", tuning.current)
    for rate, tuned, cap in tuning.trade_offs:
        words = wording.rate_words(rate)
        if tuned is None or cap is None:
            show_row(f"tuned for {words}", f"takes {successes_needed(rate):,} successes", "", "dim")
        else:
            show_figures(f"tuned for {words}", tuned, "bold" if rate == tuning.rate else "")
            show_figures(f"step cap for {words}", cap)
    for sentence in wording.describe_outcome(tuning):
        say(f"  {sentence}")
    say()
