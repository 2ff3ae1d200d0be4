"""One run of a loop: iterations until the guard has stopped it, and then the result."""

import contextlib
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opentelemetry import context
from opentelemetry.trace import StatusCode, TracerProvider
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ... import Attempt, Decision, Reason, Run
from ... import loop as guarded_loop
from ..._journal.appending import append_lines
from ..._journal.format import header, to_line
from ..._outputs.journal import newest_journal
from .agent_output import ReportedUsage
from .handback import INTERRUPTED, USAGE_UNKNOWN, Handback
from .lock import only_run
from .loop_file import LoopError, LoopFile
from .plan import policy_for
from .processes import Commands, noting_signals
from .records import Iteration, open_records, record
from .stages import CutShort, Stages
from .worktree import Worktree

_NOTIFY_SECONDS = 30
_FEEDBACK_LENGTH = 4000
# The guard's reasons, in the words of loop.toml.
_REASONS: dict[object, str] = {
    Reason.TARGET_MET: "goal-reached",
    Reason.MAX_ITERATIONS: "max-iterations",
    Reason.MAX_SECONDS: "budget-exceeded",
    Reason.MAX_TOKENS: "budget-exceeded",
    Reason.MAX_COST_USD: "budget-exceeded",
    Reason.STAGNATION: "no-progress",
    Reason.MANUAL: "interrupted",
    "needs_human": "needs-human",
    "verify_failed": "verify-failed-twice",
    "learn_failed": "learn-failed-twice",
    "usage_unknown": "usage-unknown",
}


@dataclass(kw_only=True)
class RunResult:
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
        self._handback = Handback(loop)
        self._signals: list[int] = []
        self._result = RunResult(loop=loop.name, owner=loop.owner or None)
        self._worktree: Worktree | None = None
        self._baseline = Iteration(0)
        self._chosen: Iteration | None = None

    def run(self, provider: TracerProvider) -> RunResult:
        """Raises `LoopError` if the loop cannot start. Later faults are in the result."""
        loop, result = self._loop, self._result
        if not os.path.isdir(loop.work_folder):  # noqa: PTH112 - Path.is_dir raises for some paths
            raise LoopError(f"{loop.path}: workdir is {loop.work_folder}, which is not a folder")
        with noting_signals(self._signals), only_run(loop) as locks, contextlib.closing(Commands(locks)) as commands:
            open_records(loop)
            if loop.isolation == "worktree":
                self._worktree = Worktree(loop, self._warn)
                self._baseline.commit = self._worktree.start
                self._say(f"{loop.name}: working in {self._worktree.folder}")
            # A CI job or an outer loop may have started the trace.
            carrier = {name: os.environ.get(name.upper(), "") for name in ("traceparent", "tracestate")}
            token = context.attach(TraceContextTextMapPropagator().extract(carrier))
            try:
                with guarded_loop(loop.name, policy=policy_for(loop), target=0, tracer_provider=provider) as run:
                    result.trace_id = run.trace_id
                    self._iterate(run, commands)
            except LoopError as error:
                result.reason, result.message = "error", str(error)
            finally:
                context.detach(token)
                self._keep_best()
            if result.reason == "interrupted" and self._signals:
                result.exit_code = 128 + self._signals[0]
            else:
                result.exit_code = {"goal-reached": 0, "error": 2}.get(result.reason, 1)
            self._notify(commands)
        return result

    def _iterate(self, run: Run, commands: Commands) -> None:
        def must_end() -> bool:
            return bool(self._signals) or run.decision.should_stop

        stages = Stages(self._loop, commands, self._worktree, self._handback, must_end, self._warn)
        if self._loop.counts_errors and self._loop.verify:
            with contextlib.suppress(CutShort):
                stages.measure_start(self._baseline)
                self._say(f"at the start: verified {self._baseline.check_result}")
                _journal_the_start(run, self._baseline)
        self._stop_if_due(run)
        latest = self._baseline
        while iteration := self._attempt(run, stages, latest):
            latest = iteration
            self._end_iteration(run, iteration)
            self._stop_if_due(run)
        result, decision = self._result, run.decision
        result.reason = _reason_of(decision)
        result.message = "The checks pass." if result.reason == "goal-reached" else decision.message

    def _attempt(self, run: Run, stages: Stages, previous: Iteration) -> Iteration | None:
        """None once the guard has stopped the loop. Leaving the `for` ends the attempt, so that it is judged."""
        for attempt in run:
            iteration, before = Iteration(attempt.number), run.decision
            self._result.iterations = attempt.number
            try:
                if not stages.run(iteration, self._feedback(run, previous), self._errors_to_beat):
                    cause = "interrupted" if self._signals else "timeout"
                    attempt.span.set_status(StatusCode.ERROR, cause)
                elif "act" in iteration.stages and not iteration.stages["act"].succeeded:
                    attempt.span.set_status(StatusCode.ERROR, "the act command failed")
            except LoopError:
                iteration.outcome = "error"
                self._write(run, iteration)
                raise
            finally:
                _report(attempt, iteration, self._loop)
                if iteration.usage:
                    _report_usage(attempt, iteration.usage, before, run.decision)
            if iteration.outcome != "goal-reached":
                self._stop_if_due(run)  # before the attempt ends, so that a limit does not hide this reason
            return iteration
        return None

    def _stop_if_due(self, run: Run) -> None:
        if condition := self._handback.due or (INTERRUPTED if self._signals else None):
            run.stop(condition.reason, condition.message)

    def _end_iteration(self, run: Run, iteration: Iteration) -> None:
        self._check_metering(run, iteration)
        decision = run.decision
        if iteration.usage:
            self._result.tokens, self._result.cost_usd = decision.totals.tokens, decision.totals.cost_usd
        if decision.should_stop:
            iteration.outcome = _reason_of(decision)
        if self._chosen is None or self._preference(iteration, decision) >= self._preference(self._chosen, decision):
            self._chosen = iteration
        self._write(run, iteration)
        if not decision.should_stop and (warning := decision.message or self._handback.warning):
            self._warn(warning)

    def _check_metering(self, run: Run, iteration: Iteration) -> None:
        loop, usage = self._loop, iteration.usage
        act = iteration.stages.get("act")
        if not loop.reports_usage or act is None or act.was_cut_short:
            return
        is_counted = {
            "max_tokens": usage is not None and usage.input_tokens + usage.output_tokens > 0,
            "max_cost_usd": (run.decision.totals.cost_usd or 0.0) > (self._result.cost_usd or 0.0),
        }
        limits = [name for name in is_counted if getattr(loop, name)]
        for name in limits:
            if not is_counted[name]:
                self._warn(f"iteration {iteration.number} reported no usage that counts towards budget.{name}")
        if not (loop.max_iterations or loop.max_seconds or any(is_counted[name] for name in limits)):
            run.stop(USAGE_UNKNOWN.reason, USAGE_UNKNOWN.message)

    def _preference(self, iteration: Iteration, decision: Decision) -> tuple[bool, ...]:
        """Ranks the iterations for the run's branch. Of two that are equal the later wins, as it has more work."""
        is_guards_best = self._loop.counts_errors and iteration.number == decision.best_iteration
        if iteration.verified or iteration.passed:
            return True, bool(iteration.passed)
        return False, iteration.errors == 0, is_guards_best, "act" in iteration.stages, iteration.passed is not None

    @property
    def _best(self) -> Iteration:
        """The chosen iteration, unless the start was better. The guard judges only iterations."""
        start, chosen = self._baseline, self._chosen or self._baseline
        is_worse = start.errors is not None and (chosen.errors is None or chosen.errors > start.errors)
        return start if is_worse and not chosen.verified else chosen

    @property
    def _errors_to_beat(self) -> float:
        best = self._best
        return 0 if best.verified else math.inf if best.errors is None else best.errors

    def _feedback(self, run: Run, previous: Iteration) -> dict[str, str]:
        checks = (previous.stages.get(name) for name in ("verify", "review", "eval"))
        failed = next((each for each in checks if each and (not each.succeeded or previous.errors)), None)
        advice, best = run.decision.advice, self._chosen
        if advice and best and best.commit and self._loop.counts_errors:
            advice += f" Attempt {best.number} is commit {best.commit}."
        return {
            "End of the last check's output": failed.output[-_FEEDBACK_LENGTH:] if failed else "",
            "Advice": advice or self._handback.warning,
        }

    def _write(self, run: Run, iteration: Iteration) -> None:
        record(self._loop, iteration, run.decision, self._worktree.folder if self._worktree else None)
        self._say(f"iteration {iteration.number}: verified {iteration.check_result}; {iteration.summary}")

    def _keep_best(self) -> None:
        result, best = self._result, self._best
        result.best_iteration, result.best_commit = best.number, best.commit
        if self._worktree:
            result.branch = self._worktree.branch
            try:
                result.last_branch = self._worktree.finish(best.commit or self._worktree.start)
            except LoopError as error:
                result.reason, result.message = "error", f"{result.message} {error}".strip()
            result.worktree = self._worktree.kept_at

    def _notify(self, commands: Commands) -> None:
        loop, result, signals = self._loop, self._result, self._signals
        if not loop.notify:
            return
        kinds = {"goal-reached": "done", "max-iterations": "stopped", "budget-exceeded": "stopped"}
        status = (
            f"loop={loop.name} owner={loop.owner or 'unassigned'} outcome={kinds.get(result.reason, 'handback')} "
            f"reason={result.reason} iters={result.iterations}{f' branch={result.branch}' if result.branch else ''}"
        )
        deadline, signals_before = time.monotonic() + _NOTIFY_SECONDS, len(signals)

        def must_end() -> bool:
            return len(signals) > signals_before or time.monotonic() > deadline

        environment = {**os.environ, "LOOPFORGE_ITERATION": str(result.iterations)}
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


def _reason_of(decision: Decision) -> str:
    return _REASONS.get(decision.reason, str(decision.reason))


def _journal_the_start(run: Run, start: Iteration) -> None:
    """The guard judges only iterations, and the best of them may be worse than the start."""
    if start.errors and (journal := newest_journal()):
        fields = header("loop_start", time.time_ns()) | {"loopId": run.decision.loop_id, "outputRef": start.commit}
        append_lines(journal, [to_line(fields | {"value": start.errors})])


def _report(attempt: Attempt, iteration: Iteration, loop: LoopFile) -> None:
    # A score of zero would end the loop, so there is none while the checks pass and the goal is not yet reached.
    if iteration.outcome == "goal-reached":
        error: float | None = 0
    elif loop.counts_errors:
        error = iteration.errors or None
    else:
        error = 1 if iteration.passed is False else None
    attempt.report(error_signal=error, output_ref=iteration.commit)
    if loop.no_progress_limit:
        attempt.report(progress=bool(iteration.progressed) or error == 0)


def _report_usage(attempt: Attempt, usage: ReportedUsage, before: Decision, now: Decision) -> None:
    """With Redis, an agent that has a guard of its own has already counted some or all of what it printed."""
    uncounted: dict[str, Any] = {
        name: max(0, printed - ((getattr(now.totals, name) or 0) - (getattr(before.totals, name) or 0)))
        for name in ("input_tokens", "output_tokens", "cached_tokens", "cost_usd")
        if (printed := getattr(usage, name)) is not None
    }
    attempt.report(**uncounted, model=usage.model)
