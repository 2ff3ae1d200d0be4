"""A scan's findings in words, for the terminal and for a page."""

from html import escape

from ..._core.words import counted
from ..._journal.report.page import document
from ...integrations._coding_agents.agents import AGENTS
from ..hook.cli import has_hook, settings_file
from ..output import printable
from ..replay.printout import describe_amounts
from .findings import Findings, FoundLoop

_NAMES = {"claude-code": "Claude Code", "codex": "Codex", "gemini": "Gemini CLI"}


def lines_of(loop: FoundLoop) -> list[str]:
    """The first is a heading."""
    who = _NAMES[loop.agent] + (" sub-agent" if loop.is_sub_agent else "")
    return [
        f"{loop.project}, {loop.time[:16].replace('T', ' ')}, {who}",
        loop.message,
        *(loop.excerpt._lines() if loop.excerpt else ()),
        f"Spent after a stop at step {loop.step:,}: {describe_amounts(loop.after_stop)}",
        f"Transcript: {loop.file}",
    ]


def summary(found: Findings) -> list[str]:
    if not found.files:
        return [f"Found no transcripts to read in {', '.join(found.places)}. Give their folder, or an earlier --since."]
    files = ", ".join(f"{counted(count, 'transcript')} of {_NAMES[agent]}" for agent, count in found.files.items())
    tokens = counted(found.input_tokens + found.output_tokens, "token")
    read = f"Read {files}: {counted(found.turns, 'turn')}, {counted(found.steps, 'step')}, {tokens}."
    if not found.loops:
        return [read, "Found no loops."]
    spent = f"Found {counted(len(found.loops), 'loop')}. Spent after the stops: {describe_amounts(found.after_stop)}."
    unguarded = [agent for agent in dict.fromkeys(loop.agent for loop in found.loops) if not _is_guarded(agent)]
    return [read, spent, *(f"To stop the next one, run: loopguard install {agent}" for agent in unguarded[:1])]


def _is_guarded(agent: str) -> bool:
    return any(has_hook(settings_file(AGENTS[agent], is_projects)) for is_projects in (False, True))


def page_of(found: Findings) -> str:
    body = [f"<p>{escape(printable(line))}</p>" for line in summary(found)]
    for loop in found.loops:
        heading, *lines = (escape(printable(line)) for line in lines_of(loop))
        body.append(f'<section style="overflow-wrap: anywhere"><h2>{heading}</h2><p>{"<br>".join(lines)}</p></section>')
    return document("Loops of coding agents", "\n".join(body))
