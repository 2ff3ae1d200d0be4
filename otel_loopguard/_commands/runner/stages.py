"""The commands of one iteration: learn, act, verify, eval and, when it is due, the fallback."""

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from opentelemetry.trace import get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ..._outputs.journal import newest_journal
from .agent_output import AgentOutput, Markers
from .arguments import Command
from .error_signal import JUnitReports, NoSignal, PatternCount
from .handback import NEEDS_HUMAN, NOT_COMMITTED, Handback
from .loop_file import LoopFile
from .processes import Commands, Finished
from .prompt import build_prompt, waits_for_agent
from .records import Iteration
from .stamps import stamps_of, unchanged
from .streams import MAX_LINE_BYTES, Reader
from .worktree import Worktree, without_repository


class CutShort(Exception):  # noqa: N818 - it is no fault
    """The time limit or a person ended the iteration."""


class Stages:
    def __init__(
        self,
        loop: LoopFile,
        commands: Commands,
        worktree: Worktree | None,
        handback: Handback,
        must_end: Callable[[], bool],
        warn: Callable[[str], None],
    ) -> None:
        self._loop, self._commands, self._worktree, self._handback = loop, commands, worktree, handback
        self._must_end, self._warn = must_end, warn
        self._folder: Path = worktree.folder if worktree else loop.work_folder
        self._reports = JUnitReports(self._folder, loop.junit_file) if loop.junit_file else None
        if worktree and self._reports:
            worktree.reports = self._reports.written
        self._waits_for_agent = waits_for_agent(loop)

    def run(self, iteration: Iteration, feedback: Mapping[str, str], errors_to_beat: float) -> bool:
        """Whether it ran to its end. It fills in `iteration` as it goes, so one that did not is still on record."""
        is_whole = True
        try:
            self._run_all(iteration, feedback, errors_to_beat)
        except CutShort:
            is_whole = False
        self._commit(iteration)
        return is_whole

    def measure_start(self, baseline: Iteration) -> None:
        baseline.verified = baseline.passed = self._verify(baseline)

    def _run_all(self, iteration: Iteration, feedback: Mapping[str, str], errors_to_beat: float) -> None:
        loop, handback = self._loop, self._handback
        if loop.learn:
            handback.note_stage("learn", self._run(iteration, "learn", loop.learn).succeeded)
            if handback.due:
                return
        self._act(iteration, build_prompt(loop, feedback))
        self._check(iteration)
        self._commit(iteration)
        if iteration.passed is not None:
            handback.note_stage("verify", iteration.passed)
        handback.note_request(iteration, shows_progress=iteration.markers["act"].shows_progress)
        claims_goal = iteration.markers["act"].claims_goal
        if claims_goal and iteration.passed is None:
            self._warn("the agent says that it is done, and with no [verify] only a person can tell")
            handback.due = NEEDS_HUMAN
        if not handback.due and iteration.passed and (claims_goal or not self._waits_for_agent):
            if self._passes_as_committed(iteration):
                iteration.outcome = "goal-reached"
            return
        if iteration.passed is False:
            iteration.outcome = "verify-failed" if iteration.verified is False else "eval-failed"
        if "progress" in loop.tables and not handback.due:
            self._track_progress(iteration, iteration.errors is not None and iteration.errors < errors_to_beat)

    def _check(self, iteration: Iteration) -> None:
        loop = self._loop
        is_good = self._verify(iteration) if loop.verify or loop.review else None
        is_checked_further = is_good and loop.verify and (loop.review or loop.evaluate)
        verified_files = stamps_of(self._worktree.files()) if self._worktree and is_checked_further else {}
        if is_good and loop.verify and loop.review:
            is_good = self._run(iteration, "review", loop.review, iteration.said).succeeded
        iteration.verified = iteration.passed = is_good
        if loop.evaluate:
            iteration.passed = self._run(iteration, "eval", loop.evaluate).succeeded and is_good is not False
        if is_good and unchanged(verified_files) != verified_files.keys() and not self._verify(iteration):
            self._warn(f"iteration {iteration.number} passed until the reviewer or eval changed its files")
            iteration.verified = iteration.passed = False

    def _verify(self, iteration: Iteration) -> bool:
        loop = self._loop
        pattern = PatternCount(loop.error_pattern) if loop.error_pattern else None
        command, prompt = (loop.verify, None) if loop.verify else (loop.review, iteration.said)
        with self._reports.noted() if self._reports else contextlib.nullcontext():
            check = self._run(iteration, "verify", command, prompt, pattern.readers if pattern else None)
        try:
            if counter := self._reports or pattern:
                iteration.errors = counter.count(check)
            if iteration.errors == 0 and not check.succeeded:
                raise NoSignal(f"verify counted no errors, yet its exit status is {check.exit_code}")
        except NoSignal as problem:
            iteration.errors = None
            subject = f"iteration {iteration.number}" if iteration.number else "the start"
            self._warn(f"{subject} has no score: {problem}")
        return check.succeeded and not iteration.errors

    def _passes_as_committed(self, iteration: Iteration) -> bool:
        """Runs the checks again without the agent's files that the commit lacks, if there are any."""
        loop, worktree = self._loop, self._worktree
        if not worktree or not (missing := worktree.outside_commits()):
            return True
        trial = Iteration(iteration.number)
        with worktree.ignored_work.set_aside(missing):
            passes = not loop.verify or self._verify(trial)
            passes = passes and (not loop.evaluate or self._run(trial, "eval", loop.evaluate).succeeded)
        if not passes:
            self._handback.due = NOT_COMMITTED
        return passes

    def _commit(self, iteration: Iteration) -> None:
        if self._worktree and not iteration.commit:
            subject = f"{self._loop.slug}, iteration {iteration.number}: {iteration.summary}"
            iteration.commit = self._worktree.commit(f"{subject[:100]}\n\nVerified: {iteration.check_result}")

    def _environment(self, number: int) -> dict[str, str]:
        """The LOOPFORGE_ names are part of the loop.toml format."""
        context: dict[str, str] = {}
        TraceContextTextMapPropagator().inject(context)
        if journal := newest_journal():
            context["LOOPGUARD_JOURNAL"] = str(journal)  # absolute, since a command's folder may be a worktree
        return {
            **(without_repository(os.environ) if self._worktree else os.environ),
            **{name.upper(): value for name, value in context.items()},
            "LOOPFORGE_ITERATION": str(number),
            "LOOPFORGE_NO_PROGRESS_ROUNDS": str(self._handback.idle_rounds),
            "LOOPFORGE_NO_PROGRESS_LIMIT": str(self._loop.no_progress_limit or 0),
            "LOOPFORGE_FALLBACK_DUE_NEXT": str(int(self._handback.is_fallback_due_next)),
        }

    def _act(self, iteration: Iteration, prompt: str) -> None:
        iteration.markers["act"] = Markers(self._loop.markers)
        output = AgentOutput(prompt, iteration.markers["act"])
        try:
            with self._as_agents_work():
                self._run(iteration, "act", self._loop.act, prompt, (output.read_stdout, output.read_stderr))
        finally:
            iteration.said = output.words
            iteration.usage = output.usage if self._loop.reports_usage else None
        if output.has_unread_line and self._loop.reports_usage:
            self._warn(f"the agent printed a line of over {MAX_LINE_BYTES >> 20} MiB. Usage in it is not counted")

    def _as_agents_work(self) -> contextlib.AbstractContextManager[None]:
        return self._worktree.ignored_work.noted() if self._worktree else contextlib.nullcontext()

    def _track_progress(self, iteration: Iteration, is_new_best: bool) -> None:
        loop, handback, markers = self._loop, self._handback, iteration.markers
        sources = ("eval",) if loop.needs_eval_progress else ("learn", "act", "eval")
        progressed = is_new_best or any(markers[name].shows_progress for name in sources if name in markers)
        if not progressed and handback.is_fallback_due_next:
            with self._as_agents_work():
                self._run(iteration, "fallback", loop.fallback)
            progressed = markers["fallback"].shows_progress
        if not progressed and handback.idle_rounds + 1 == loop.no_progress_limit:
            iteration.outcome = "no-progress"
        iteration.progressed = progressed
        handback.note_progress(progressed)
        handback.note_request(iteration, shows_progress=False)

    def _run(
        self,
        iteration: Iteration,
        name: str,
        command: Command,
        prompt: str | None = None,
        readers: tuple[Reader, Reader] | None = None,
    ) -> Finished:
        if self._must_end():
            raise CutShort
        if readers is None:
            markers = iteration.markers[name] = Markers(self._loop.markers)
            readers = markers.read, markers.read
        environment = self._environment(iteration.number)
        finished = self._commands.run(
            command, self._folder, environment, self._must_end, prompt=prompt, readers=readers
        )
        iteration.stages[name] = finished
        get_current_span().add_event(
            "loopguard.stage",
            {"loopguard.stage": name, "process.exit.code": finished.exit_code, "loopguard.seconds": finished.seconds},
        )
        if finished.was_cut_short:
            raise CutShort
        return finished
