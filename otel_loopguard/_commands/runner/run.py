"""One run of a loop: iterations until the guard has stopped it, and then the result."""

import contextlib
import os
import time

from opentelemetry import context
from opentelemetry.trace import StatusCode, TracerProvider
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ... import Attempt, Decision, Reason
from ... import loop as guarded_loop
from ..._journal.appending import append_lines
from ..._journal.format import header, to_line
from ..._outputs.journal import newest_journal
from .handback import HandBack
from .lock import only_run
from .loop_file import LoopError, LoopFile
from .plan import policy_for
from .processes import Commands, noting_signals
from .records import Iteration, RunResult, open_records, record
from .stages import CutShort, Stages
from .terminal import tell, warn
from .worktree import Worktree

_NOTIFY_SECONDS = 30
_OUTCOMES = {"goal-reached": "done", "max-iterations": "stopped", "budget-exceeded": "stopped"}
# The guard's reasons, in the words of loop.toml.
_REASONS: dict[object, str] = {
    Reason.TARGET_MET: "goal-reached",
    Reason.MAX_ITERATIONS: "max-iterations",
    **dict.fromkeys((Reason.MAX_SECONDS, Reason.MAX_TOKENS, Reason.MAX_COST_USD), "budget-exceeded"),
    Reason.STAGNATION: "no-progress",
    Reason.MANUAL: "interrupted",
    "needs_human": "needs-human",
    "verify_failed": "verify-failed-twice",
    "learn_failed": "learn-failed-twice",
    "usage_unknown": "usage-unknown",
}


class Runner:
    def __init__(self, loop: LoopFile, provider: TracerProvider) -> None:
        self._loop = loop
        self._run = guarded_loop(loop.name, policy=policy_for(loop), target=0, tracer_provider=provider)
        self._signals: list[int] = []
        self._result = RunResult(loop=loop.name, owner=loop.owner or None)
        self._worktree: Worktree | None = None
        self._best = Iteration(0)

    def run(self) -> RunResult:
        """Raises `LoopError` if the loop cannot start. Later faults are in the result."""
        loop, result = self._loop, self._result
        if not os.path.isdir(loop.work_folder):  # noqa: PTH112 - Path.is_dir raises for some paths
            raise LoopError(f"{loop.path}: workdir is {loop.work_folder}, which is not a folder")
        with noting_signals(self._signals), only_run(loop) as locks, contextlib.closing(Commands(locks)) as commands:
            open_records(loop)
            if loop.isolation == "worktree":
                self._worktree = Worktree(loop)
                self._best.commit = self._worktree.start
                tell(f"{loop.name}: working in {self._worktree.folder}")
            # A CI job or an outer loop may have started the trace.
            carrier = {name: os.environ.get(name.upper(), "") for name in ("traceparent", "tracestate")}
            token = context.attach(TraceContextTextMapPropagator().extract(carrier))
            try:
                with self._run as run:
                    result.trace_id = run.trace_id
                    self._iterate(Stages(loop, commands, self._worktree, run, self._signals))
            except (LoopError, OSError) as error:
                result.message = str(error)
            finally:
                context.detach(token)
                self._keep_best()
            result.exit_code = {"goal-reached": 0, "error": 2}.get(result.reason, 1)
            if result.reason == "interrupted" and self._signals:
                result.exit_code = 128 + self._signals[0]
            if loop.notify:
                self._notify(commands)
        return result

    def _iterate(self, stages: Stages) -> None:
        latest = self._best
        if self._loop.counts_errors and self._loop.verify:
            self._measure_start(stages, latest)
        decision = self._run.decision
        while iteration := self._attempt(stages, latest):
            self._check_metering(iteration, decision.totals.cost_usd or 0.0)
            latest, decision = iteration, self._run.decision
            if decision.should_stop:
                iteration.outcome = _reason_of(decision)
            self._best = max(self._best, iteration, key=Iteration.rank)
            self._record(iteration)
            if not decision.should_stop and (warning := decision.message or stages.conditions.warning):
                warn(warning)
        result, decision = self._result, self._run.decision
        result.reason = _reason_of(decision)
        result.message = "The checks pass." if result.reason == "goal-reached" else decision.message
        if "best_iteration" in decision.evidence and not self._best.number and self._best.errors:
            result.message = f"No iteration beat the start, whose error was {self._best.errors:g}."

    def _measure_start(self, stages: Stages, start: Iteration) -> None:
        with contextlib.suppress(CutShort):
            stages.measure_start(start)
            tell(f"at the start: verified {start.check_result}")
        # The guard judges only iterations, and the best of them may be worse than the start.
        if start.errors and (journal := newest_journal()):
            fields = {"loopId": self._run.decision.loop_id, "outputRef": start.commit, "value": start.errors}
            append_lines(journal, [to_line(header("loop_start", time.time_ns()) | fields)])

    def _attempt(self, stages: Stages, previous: Iteration) -> Iteration | None:
        """None once the guard has stopped the loop. Leaving the `for` ends the attempt, so that it is judged."""
        self._stop_if_signalled()
        for attempt in self._run:
            iteration, before = Iteration(attempt.number), self._run.decision
            self._result.iterations = attempt.number
            try:
                stages.run(iteration, previous, self._best)
            except HandBack as handback:
                self._run.stop(*handback.args)
            except CutShort:
                attempt.span.set_status(StatusCode.ERROR, "interrupted" if self._signals else "timeout")
            except (LoopError, OSError):
                iteration.outcome = "error"
                self._record(iteration)
                raise
            finally:
                self._report(attempt, iteration, before)
            if iteration.outcome != "goal-reached":
                self._stop_if_signalled()  # before the attempt ends, so that a limit does not hide this reason
            return iteration
        return None

    def _stop_if_signalled(self) -> None:
        if self._signals:
            self._run.stop("interrupted", "The run was stopped by hand.")

    def _report(self, attempt: Attempt, iteration: Iteration, before: Decision) -> None:
        # A score of zero would end the loop, so there is none while the checks pass and the goal is not yet reached.
        if iteration.outcome == "goal-reached":
            error: float | None = 0
        elif self._loop.counts_errors:
            error = iteration.errors or None
        else:
            error = 1 if iteration.passed is False else None
        progress = (bool(iteration.progressed) or error == 0) if self._loop.no_progress_limit else None
        # With Redis, an agent that has a guard of its own has already counted some or all of what it printed.
        usage, now = dict(iteration.usage or {}), self._run.decision.totals
        for name in ("input_tokens", "output_tokens", "cached_tokens", "cost_usd"):
            if usage.get(name):
                counted = (getattr(now, name) or 0) - (getattr(before.totals, name) or 0)
                usage[name] = max(0, usage[name] - counted)
        attempt.report(error_signal=error, output_ref=iteration.commit, progress=progress, **usage)

    def _check_metering(self, iteration: Iteration, cost_before: float) -> None:
        loop, usage, act = self._loop, iteration.usage, iteration.stages.get("act")
        if not loop.reports_usage or act is None or act.was_cut_short:
            return
        is_counted = {
            "max_tokens": usage is not None and usage["input_tokens"] + usage["output_tokens"] > 0,
            "max_cost_usd": (self._run.decision.totals.cost_usd or 0.0) > cost_before,
        }
        limits = [name for name in is_counted if getattr(loop, name)]
        for name in limits:
            if not is_counted[name]:
                warn(f"iteration {iteration.number} reported no usage that counts towards budget.{name}")
        if not (loop.max_iterations or loop.max_seconds or any(is_counted[name] for name in limits)):
            message = "No limit can be enforced without the agent's usage. Set trigger.max_iterations."
            self._run.stop("usage_unknown", message)

    def _record(self, iteration: Iteration) -> None:
        record(self._loop, iteration, self._run.decision, self._worktree.folder if self._worktree else None)
        tell(f"iteration {iteration.number}: verified {iteration.check_result}; {iteration.summary}")

    def _keep_best(self) -> None:
        result, best, totals = self._result, self._best, self._run.decision.totals
        result.best_iteration, result.best_commit = best.number, best.commit
        if totals.tokens or totals.cost_usd is not None:
            result.tokens, result.cost_usd = totals.tokens, totals.cost_usd
        if self._worktree:
            result.branch = self._worktree.branch
            try:
                result.last_branch = self._worktree.finish(best.commit or self._worktree.start)
            except LoopError as error:
                result.reason, result.message = "error", f"{result.message} {error}".strip()
            result.worktree = self._worktree.kept_at

    def _notify(self, commands: Commands) -> None:
        loop, result = self._loop, self._result
        status = (
            f"loop={loop.name} owner={loop.owner or 'unassigned'} outcome={_OUTCOMES.get(result.reason, 'handback')} "
            f"reason={result.reason} iters={result.iterations}{f' branch={result.branch}' if result.branch else ''}"
        )
        line = " ".join(status.split()) + "\n"
        environment = {**os.environ, "LOOPFORGE_ITERATION": str(result.iterations)}
        deadline, signals_before = time.monotonic() + _NOTIFY_SECONDS, len(self._signals)

        def must_end() -> bool:
            return len(self._signals) > signals_before or time.monotonic() > deadline

        try:
            finished = commands.run(loop.notify, loop.work_folder, environment, must_end, line, is_trusted=True)
        except (LoopError, OSError) as error:
            warn(f"handback.notify failed: {error}")
            return
        if not finished.succeeded:
            warn(f"handback.notify failed with exit status {finished.exit_code}")
        for line in finished.output.strip().splitlines()[:20]:
            tell(line)


def _reason_of(decision: Decision) -> str:
    return _REASONS.get(decision.reason, str(decision.reason))
