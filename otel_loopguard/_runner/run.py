"""One run of a loop: the guard says when it ends, and this says how."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from opentelemetry.trace import StatusCode, TracerProvider

from .. import Attempt, Reason, Run, stop
from .. import loop as guarded_loop
from .handback import Handback
from .lock import only_run
from .loop_file import LoopError, LoopFile
from .plan import policy_for
from .processes import Commands, Interruption
from .records import Iteration, open_records, record
from .stages import CutShort, Stages
from .worktree import Worktree

_NOTIFY_SECONDS = 30
_FEEDBACK_LENGTH = 4000
_REASONS: dict[object, str] = {
    Reason.TARGET_MET: "goal-reached",
    Reason.MAX_ITERATIONS: "max-iterations",
    Reason.MAX_SECONDS: "budget-exceeded",
    Reason.MAX_TOKENS: "budget-exceeded",
    Reason.MAX_COST_USD: "budget-exceeded",
    Reason.STAGNATION: "no-progress",
    Reason.MANUAL: "interrupted",
}
_MESSAGES = {
    "goal-reached": "The checks pass.",
    "needs-human": "The agent asks for a person.",
    "no-progress": "The no-progress limit is reached.",
    "verify-failed-twice": "The checks failed twice in a row.",
    "learn-failed-twice": "The learn command failed twice in a row.",
    "usage-unknown": "No limit can be enforced without the agent's usage. Set trigger.max_iterations.",
    "interrupted": "The run was stopped by hand.",
}


@dataclass(kw_only=True)
class Outcome:
    """How a run ended. `run --json` prints these fields."""

    loop: str
    owner: str | None
    reason: str = "error"
    message: str = ""
    iterations: int = 0
    best_iteration: int | None = None
    """0 when the starting point was better than every iteration."""
    best_commit: str | None = None
    branch: str | None = None
    last_branch: str | None = None
    worktree: str | None = None
    """Its folder, if it was kept because it holds work that no commit has."""
    tokens: int | None = None
    cost_usd: float | None = None
    trace_id: str | None = None
    exit_code: int = 2


class Runner:
    def __init__(self, loop: LoopFile, say: Callable[[str], None], warn: Callable[[str], None]) -> None:
        self._loop, self._say, self._warn = loop, say, warn
        self._handback, self._interruption = Handback(loop), Interruption()
        self._outcome = Outcome(loop=loop.name, owner=loop.owner or None)
        self._worktree: Worktree | None = None
        self._baseline = Iteration(0)
        self._best: Iteration | None = None

    def run(self, tracer_provider: TracerProvider) -> Outcome:
        """Raises `LoopError` if the loop cannot start. Later faults are in the outcome."""
        loop, outcome = self._loop, self._outcome
        if not os.path.isdir(loop.work_folder):  # noqa: PTH112 - Path.is_dir raises for some paths
            raise LoopError(f"{loop.path}: workdir is {loop.work_folder}, which is not a folder")
        with self._interruption.caught(), only_run(loop) as locks, contextlib.closing(Commands(locks)) as commands:
            open_records(loop)
            if loop.isolation == "worktree":
                self._worktree = Worktree(loop, self._warn)
                self._baseline.commit = self._worktree.start
                self._say(f"{loop.name}: working in {self._worktree.folder}")
            policy = policy_for(loop, self._handback)
            try:
                with guarded_loop(loop.name, policy=policy, target=0, tracer_provider=tracer_provider) as run:
                    outcome.trace_id = run.trace_id
                    self._iterate(run, commands)
            except LoopError as error:
                outcome.reason, outcome.message = "error", str(error)
            finally:
                self._keep_best()
            if outcome.reason == "interrupted" and self._interruption.signals:
                outcome.exit_code = 128 + self._interruption.signals[0]
            else:
                outcome.exit_code = {"goal-reached": 0, "error": 2}.get(outcome.reason, 1)
            self._notify(commands)
        return outcome

    def _iterate(self, run: Run, commands: Commands) -> None:
        def must_end() -> bool:
            return bool(self._interruption.signals) or run.decision.should_stop

        stages = Stages(self._loop, commands, self._worktree, self._handback, must_end, self._warn)
        if self._loop.counts_errors and self._loop.verify:
            with contextlib.suppress(CutShort):
                stages.measure_start(self._baseline)
                self._say(f"at the start: verified {self._baseline.verdict}")
        latest = self._baseline
        while not self._has_ended(run, latest) and (iteration := self._attempt(run, stages, latest)):
            latest = iteration
            self._close(run, iteration)
        self._has_ended(run, latest)

    def _attempt(self, run: Run, stages: Stages, previous: Iteration) -> Iteration | None:
        """Leaving the `for` ends the attempt, so its verdict is known before the next one starts."""
        for attempt in run:
            iteration = Iteration(attempt.number)
            self._outcome.iterations = attempt.number
            try:
                if not stages.run(iteration, self._feedback(run, previous)):
                    cause = "interrupted" if self._interruption.signals else "timeout"
                    attempt.span.set_status(StatusCode.ERROR, cause)
                elif "act" in iteration.stages and not iteration.stages["act"].succeeded:
                    attempt.span.set_status(StatusCode.ERROR, "the act command failed")
            except LoopError:
                iteration.outcome = "error"
                self._write(run, iteration)
                raise
            finally:
                _report(attempt, iteration, self._loop)
            return iteration
        return None

    def _close(self, run: Run, iteration: Iteration) -> None:
        self._check_metering(run, iteration)
        if self._has_ended(run, iteration):
            iteration.outcome = self._outcome.reason
        if self._best is None or self._rank(run, iteration) >= self._rank(run, self._best):
            self._best = iteration
        self._write(run, iteration)

    def _has_ended(self, run: Run, latest: Iteration) -> bool:
        outcome = self._outcome
        due = self._handback.due or ("interrupted" if self._interruption.signals else None)
        if due and not run.decision.should_stop:
            # The guard's detectors warn before they stop, and the file's conditions do not wait for that.
            stop(run.trace_id)
        decision = run.decision
        if latest.usage:
            outcome.tokens, outcome.cost_usd = decision.totals.tokens, decision.totals.cost_usd
        if decision.should_stop:
            reason = _REASONS.get(decision.reason, str(decision.reason))
            outcome.reason = reason if reason == "goal-reached" else due or reason
            outcome.message = self._handback.message or _MESSAGES.get(outcome.reason, decision.message)
        return decision.should_stop

    def _check_metering(self, run: Run, iteration: Iteration) -> None:
        loop, usage = self._loop, iteration.usage
        act = iteration.stages.get("act")
        if not loop.reports_usage or act is None or act.was_cut_short:
            return
        is_counted = {
            "max_tokens": usage is not None and usage.input_tokens + usage.output_tokens > 0,
            "max_cost_usd": (run.decision.totals.cost_usd or 0.0) > (self._outcome.cost_usd or 0.0),
        }
        limits = [name for name in is_counted if getattr(loop, name)]
        for name in limits:
            if not is_counted[name]:
                self._warn(f"iteration {iteration.number} reported no usage that counts towards budget.{name}")
        if not (loop.max_iterations or loop.max_seconds or any(is_counted[name] for name in limits)):
            self._handback.due = self._handback.due or "usage-unknown"

    def _rank(self, run: Run, iteration: Iteration) -> tuple[bool, ...]:
        """Higher is better. Of equals the latest wins, for it has the most work, unless errors are counted."""
        is_guards_best = self._loop.counts_errors and iteration.number == run.decision.best_iteration
        if iteration.verified or iteration.passed:
            return True, bool(iteration.passed)
        return False, iteration.errors == 0, is_guards_best, "act" in iteration.stages, iteration.passed is not None

    def _feedback(self, run: Run, previous: Iteration) -> dict[str, str]:
        checks = (previous.stages.get(name) for name in ("verify", "review", "eval"))
        failed = next((each for each in checks if each and (not each.succeeded or previous.errors)), None)
        advice, best = run.decision.advice, self._best
        if advice and best and best.commit and self._loop.counts_errors:
            advice += f" Attempt {best.number} is commit {best.commit}."
        return {"End of the last check's output": failed.output[-_FEEDBACK_LENGTH:] if failed else "", "Advice": advice}

    def _write(self, run: Run, iteration: Iteration) -> None:
        decision = run.decision
        record(self._loop, iteration, decision, self._worktree.folder if self._worktree else None)
        self._say(f"iteration {iteration.number}: verified {iteration.verdict}; {iteration.summary}")
        if decision.action == "warn":
            self._warn(decision.message)

    def _keep_best(self) -> None:
        outcome, best, start = self._outcome, self._best or self._baseline, self._baseline
        if start.errors is not None and not best.verified and (best.errors is None or best.errors > start.errors):
            best = start
        outcome.best_iteration, outcome.best_commit = best.number, best.commit
        if self._worktree:
            outcome.branch = self._worktree.branch
            try:
                outcome.last_branch = self._worktree.finish(best.commit or self._worktree.start)
            except LoopError as error:
                outcome.reason, outcome.message = "error", f"{outcome.message} {error}".strip()
            outcome.worktree = self._worktree.kept_at

    def _notify(self, commands: Commands) -> None:
        loop, outcome, signals = self._loop, self._outcome, self._interruption.signals
        if not loop.notify:
            return
        kinds = {"goal-reached": "done", "max-iterations": "stopped", "budget-exceeded": "stopped"}
        status = (
            f"loop={loop.name} owner={loop.owner or 'unassigned'} outcome={kinds.get(outcome.reason, 'handback')} "
            f"reason={outcome.reason} iters={outcome.iterations}{f' branch={outcome.branch}' if outcome.branch else ''}"
        )
        deadline, signals_before = time.monotonic() + _NOTIFY_SECONDS, len(signals)

        def must_end() -> bool:
            return len(signals) > signals_before or time.monotonic() > deadline

        environment = {**os.environ, "LOOPFORGE_ITERATION": str(outcome.iterations)}
        try:
            line = " ".join(status.split()) + "\n"
            finished = commands.run(loop.notify, loop.work_folder, environment, must_end, prompt=line, is_trusted=True)
        except LoopError as error:
            self._warn(f"handback.notify failed: {error}")
            return
        if not finished.succeeded:
            self._warn(f"handback.notify failed with exit status {finished.exit_code}")
        for line in finished.output.strip().splitlines()[:20]:
            self._say(line)


def _report(attempt: Attempt, iteration: Iteration, loop: LoopFile) -> None:
    # Zero is the target, so passing checks that are not yet the goal go unscored.
    if iteration.outcome == "goal-reached":
        error: float | None = 0
    elif loop.counts_errors:
        error = iteration.errors or None
    else:
        error = 1 if iteration.passed is False else None
    attempt.report(error_signal=error, output_ref=iteration.commit)
    # Detectors run only on an attempt that has one of these two.
    if loop.no_progress_limit:
        attempt.report(progress=bool(iteration.progressed) or error == 0)
    else:
        attempt.report(finding=iteration.outcome)
    if usage := iteration.usage:
        attempt.report(
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cached_tokens=usage.cached_tokens,
            cost_usd=usage.cost_usd,
            model=usage.model,
        )
