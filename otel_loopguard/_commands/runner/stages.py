"""The commands of one iteration: learn, act, verify, eval and, when it is due, the fallback."""

import contextlib
import math
import os

from opentelemetry.trace import StatusCode, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ... import Run
from ..._outputs.journal import newest_journal
from .agent_output import AgentOutput, Markers
from .arguments import Command
from .error_signal import JUnitReports, NoSignal, PatternCount
from .handback import Conditions, HandBack
from .loop_file import LoopFile
from .processes import Commands, Finished
from .prompt import build_prompt, waits_for_agent
from .records import Iteration
from .streams import Reader
from .terminal import warn
from .worktree import Worktree, without_repository


class CutShort(Exception):  # noqa: N818 - it is no fault
    """The time limit or a person ended the iteration."""


class Stages:
    def __init__(
        self, loop: LoopFile, commands: Commands, worktree: Worktree | None, run: Run, signals: list[int]
    ) -> None:
        self._loop, self._commands, self._worktree = loop, commands, worktree
        self._guarded, self._signals = run, signals
        self._folder = worktree.folder if worktree else loop.work_folder
        self._reports = JUnitReports(self._folder, loop.junit_file) if loop.junit_file else None
        if worktree and self._reports:
            worktree.reports = self._reports.written
        self._as_agents_work = worktree.ignored_work.noted if worktree else contextlib.nullcontext
        self._waits_for_agent = waits_for_agent(loop)
        self.conditions = Conditions(loop)

    def measure_start(self, start: Iteration) -> None:
        start.passed = self._verify(start)

    def run(self, iteration: Iteration, previous: Iteration, best: Iteration) -> None:
        """It fills in `iteration` as it goes, so one that ends in `HandBack` or `CutShort` is still on record."""
        loop = self._loop
        try:
            if loop.learn:
                self.conditions.note_stage("learn", self._run(iteration, "learn", loop.learn).succeeded)
            self._act(iteration, build_prompt(loop, previous, self._advice(best)))
            self._check(iteration)
        finally:
            if self._worktree:
                subject = f"{loop.slug}, iteration {iteration.number}: {iteration.summary}"
                iteration.commit = self._worktree.commit(f"{subject[:100]}\n\nVerified: {iteration.check_result}")
        self._conclude(iteration, best)

    def _advice(self, best: Iteration) -> str:
        advice = self._guarded.decision.advice
        if advice and best.commit and self._loop.counts_errors:
            advice += f" {f'Attempt {best.number}' if best.number else 'The start'} is commit {best.commit}."
        return advice or self.conditions.warning

    def _act(self, iteration: Iteration, prompt: str) -> None:
        markers = iteration.markers["act"] = Markers(self._loop.markers)
        output = AgentOutput(prompt, markers, self._guarded._loop if self._loop.reports_usage else None)
        try:
            with self._as_agents_work():
                if not self._run(iteration, "act", self._loop.act, prompt, output.readers).succeeded:
                    get_current_span().set_status(StatusCode.ERROR, "the act command failed")
        finally:
            iteration.said, iteration.usage = output.words, output.usage()

    def _check(self, iteration: Iteration) -> None:
        """`passed` is set last, since an iteration that is cut short has not passed."""
        loop = self._loop
        verified = passed = self._verify(iteration) if loop.verify or loop.review else None
        worktree = self._worktree if verified and loop.verify and (loop.review or loop.evaluate) else None
        verified_files = worktree.stamps() if worktree else {}
        if verified and loop.verify and loop.review:
            verified = passed = self._run(iteration, "review", loop.review, iteration.said).succeeded
        iteration.verified = verified
        if loop.evaluate:
            passed = self._run(iteration, "eval", loop.evaluate).succeeded and verified is not False
        if verified and worktree and worktree.stamps() != verified_files and not self._verify(iteration):
            warn(f"iteration {iteration.number} passed until the reviewer or eval changed its files")
            verified = passed = False
        iteration.verified, iteration.passed = verified, passed
        if passed is False:
            iteration.outcome = "verify-failed" if verified is False else "eval-failed"

    def _verify(self, iteration: Iteration) -> bool:
        loop = self._loop
        pattern = PatternCount(loop.error_pattern) if loop.error_pattern else None
        command, prompt = (loop.verify, None) if loop.verify else (loop.review, iteration.said)
        with self._reports.noted() if self._reports else contextlib.nullcontext():
            check = self._run(iteration, "verify", command, prompt, pattern.readers if pattern else None)
        try:
            if counter := self._reports or pattern:
                iteration.errors = counter.count(check.succeeded)
            if iteration.errors == 0 and not check.succeeded:
                raise NoSignal(f"verify counted no errors, yet its exit status is {check.exit_code}")
        except NoSignal as problem:
            iteration.errors = None
            warn(f"{f'iteration {iteration.number}' if iteration.number else 'the start'} has no score: {problem}")
        return check.succeeded and not iteration.errors

    def _conclude(self, iteration: Iteration, best: Iteration) -> None:
        loop, conditions, said = self._loop, self.conditions, iteration.markers["act"]
        sources = {"eval"} if loop.needs_eval_progress else {"learn", "act", "eval"}
        has_marker = any(markers.shows_progress for stage, markers in iteration.markers.items() if stage in sources)
        conditions.note_request(said.needs_human, progressed=has_marker)
        if iteration.passed is None and said.claims_goal:
            raise HandBack("needs_human", "The agent says that it is done. With no [verify], only a person can tell.")
        if iteration.passed is not None and "verify-failed-twice" in loop.handback_on:
            conditions.note_stage("verify", iteration.passed)
        if iteration.passed and (said.claims_goal or not self._waits_for_agent):
            self._check_as_committed(iteration.number)
            iteration.outcome = "goal-reached"
        elif "progress" in loop.tables:
            fewest_errors = math.inf if best.errors is None else best.errors
            is_new_low = iteration.errors is not None and iteration.errors < fewest_errors
            iteration.progressed = has_marker or is_new_low or self._fall_back(iteration)
            conditions.note_request(said.needs_human, progressed=iteration.progressed)
            if not iteration.progressed and conditions.is_last_chance:
                iteration.outcome = "no-progress"
            conditions.note_progress(iteration.progressed)

    def _check_as_committed(self, number: int) -> None:
        """Runs the checks again without the agent's files that the commit lacks, if there are any."""
        loop, worktree, trial = self._loop, self._worktree, Iteration(number)
        if worktree and (missing := worktree.outside_commits()):
            with worktree.ignored_work.set_aside(missing):
                passes = not loop.verify or self._verify(trial)
                if not passes or (loop.evaluate and not self._run(trial, "eval", loop.evaluate).succeeded):
                    raise HandBack("needs_human", "The checks pass only with files that no commit holds.")

    def _fall_back(self, iteration: Iteration) -> bool:
        """Whether the fallback was due, and made progress."""
        if not (self._loop.fallback and self.conditions.is_last_chance):
            return False
        with self._as_agents_work():
            self._run(iteration, "fallback", self._loop.fallback)
        return iteration.markers["fallback"].shows_progress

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
        finished = self._commands.run(command, self._folder, environment, self._must_end, prompt, readers=readers)
        iteration.stages[name] = finished
        facts = {"process.exit.code": finished.exit_code, "loopguard.seconds": finished.seconds}
        get_current_span().add_event("loopguard.stage", {"loopguard.stage": name, **facts})
        if finished.was_cut_short:
            raise CutShort
        return finished

    def _must_end(self) -> bool:
        return bool(self._signals) or self._guarded.decision.should_stop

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
            "LOOPFORGE_NO_PROGRESS_ROUNDS": str(self.conditions.idle_rounds),
            "LOOPFORGE_NO_PROGRESS_LIMIT": str(self._loop.no_progress_limit or 0),
            "LOOPFORGE_FALLBACK_DUE_NEXT": "1" if self._loop.fallback and self.conditions.is_last_chance else "0",
        }
