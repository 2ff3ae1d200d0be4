"""Replays transcripts, and keeps the turns that would have been stopped."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from ..._core.decision import Action, Excerpt
from ..._core.loops.facts import LoopOpened
from ..._core.loops.tree import LoopTree
from ..._core.policy import Policy
from ..._sources.recordings.recording import Progress, open_recording
from ..._sources.transcripts.facts import facts_of, loop_of, policies_by_agent
from ..._sources.transcripts.places import files_in
from ..._sources.transcripts.turns import Turn
from ..replay.player import Replay
from ..replay.results import Counts


@dataclass(frozen=True, slots=True)
class FoundLoop:
    agent: str
    is_sub_agent: bool
    project: str
    file: str
    time: str
    reason: str
    message: str
    excerpt: Excerpt | None
    step: int
    after_stop: Counts


@dataclass(slots=True)
class Findings:
    places: list[str]
    files: dict[str, int] = field(default_factory=dict)
    turns: int = 0
    steps: int = 0
    tool_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    after_stop: Counts = field(default_factory=Counts)
    loops: list[FoundLoop] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def find_loops(places: Sequence[Path], policy: Policy, since: float | None, progress: Progress) -> Findings:
    found = Findings([str(place) for place in places])
    with open_recording(progress) as recording:
        for place in filter(Path.exists, places):
            for path in files_in(place, recording.warnings.append) if place.is_dir() else [str(place)]:
                recording.transcripts.add(path, since or 0)
        replay, policies = Replay(recording, replace(policy, record_excerpts=True)), policies_by_agent(policy)
        for turn in recording.transcripts:
            if since is not None and turn.latest_ns < since * 1e9:
                continue
            found.turns += 1
            found.steps += len(turn.steps)
            for step in turn.steps.values():
                found.tool_calls += len(step.calls)
                found.input_tokens += step.usage.input_tokens if step.usage else 0
                found.output_tokens += step.usage.output_tokens if step.usage else 0
            if not _may_be_stopped(turn, policies[turn.agent]):
                continue
            (loop,) = replay.play_turn(turn).finished
            if (stop := loop.stop) is not None:
                when = datetime.fromtimestamp(stop.time_ns // 10**9).astimezone().isoformat()
                where = turn.agent, bool(turn.prompt.thread), turn.project, turn.file, when
                why = str(stop.decision.reason), stop.decision.message, stop.decision.excerpt
                found.loops.append(FoundLoop(*where, *why, stop.step, loop.after_stop))
        found.files, found.after_stop = dict(recording.transcripts.read), replay.after_stop
        found.warnings = [*recording.warnings, *replay.warnings]
    found.loops.sort(key=lambda loop: (loop.after_stop.cost_usd or 0, loop.after_stop.input_tokens), reverse=True)
    return found


def _may_be_stopped(turn: Turn, policy: Policy) -> bool:
    """Most turns are healthy, and a bare tree shows that sooner than a replay with its prices and timeline."""
    if policy.quotas or policy.judge:
        return True
    loop = loop_of(turn, policy)
    tree = LoopTree.for_facts(loop.key, [LoopOpened(loop, loop.started_ns)])
    for facts in facts_of(turn, loop, is_priced=loop.limits_usage):
        tree.apply(facts)
        if tree.root.state.verdict.action is Action.STOP:
            return True
    return False
