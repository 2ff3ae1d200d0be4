"""What a run will do: the guard's policy, whether the loop may start, and the text of --dry-run."""

import shlex
import shutil
from collections.abc import Iterator
from dataclasses import replace

from ... import Budget, Convergence, Policy
from .arguments import embeds_prompt
from .loop_file import LoopError, LoopFile
from .prompt import waits_for_agent
from .rules import findings_in


def policy_for(loop: LoopFile) -> Policy:
    """The file's limits, and no default of the guard's that would end the loop before them."""
    budget = Budget(
        max_iterations=loop.max_iterations,
        max_steps=None,
        max_tokens=loop.max_tokens if loop.reports_usage else None,
        max_cost_usd=loop.max_cost_usd if loop.reports_usage else None,
        max_seconds=loop.max_seconds,
    )
    # An exit status shows no improvement before it passes, so by default only a count can stall.
    convergence = Convergence() if loop.counts_errors and not loop.patience else Convergence(patience=loop.patience)
    if loop.divergence_patience:
        convergence = replace(convergence, divergence_patience=loop.divergence_patience)
    policy = Policy(mode="enforce", budget=budget, convergence=convergence, detectors=[])
    return policy._from(("run", str(loop.path.absolute())))


def refuse_if_unsafe(loop: LoopFile) -> None:
    reasons = [f"{each.code} {each.message} {each.fix}" for each in findings_in(loop) if each.code in ("L002", "L010")]
    if not (loop.max_iterations or loop.max_seconds or loop.reports_usage):
        reasons.append(
            "It has no hard stop: token and cost limits hold only with act.reports_usage = true. "
            "Set trigger.max_iterations or budget.max_seconds."
        )
    if loop.isolation not in ("", "none", "worktree"):
        reasons.append(f'isolation.mode must be "worktree" or "none", not {loop.isolation!r}.')
    if loop.missing(loop.prompt_file):
        reasons.append(f"act.prompt_file is {loop.folder / loop.prompt_file}, which does not exist.")
    if reasons:
        raise LoopError(f"refusing to run {loop.path}: {reasons[0]}")


def missing_programs(loop: LoopFile) -> Iterator[str]:
    """A program with a path is left to the run, since it depends on the worktree."""
    for key, (program, *_) in loop.commands.items():
        if key != "handback.notify" and "/" not in program and not shutil.which(program):
            yield f"{key} needs {program}, which is not on the PATH. Install it, or change the command"


def cautions(loop: LoopFile) -> Iterator[str]:
    """Where the run will not do what the file seems to say."""
    yield from loop.warnings
    limits = [f"budget.{name}" for name in ("max_tokens", "max_cost_usd") if getattr(loop, name)]
    if limits and not loop.reports_usage:
        yield (
            f"{' and '.join(limits)} {'are' if limits[1:] else 'is'} not enforced, because the act command does not "
            "report its usage. Have it print its tokens and cost as JSON, and set act.reports_usage = true"
        )
    if loop.counts_errors and "verify-failed-twice" in loop.handback_on:
        yield "verify-failed-twice ends the loop even while its error falls. Remove it to let the error decide"
    for key, command in loop.commands.items():
        if key in ("act.command", "verify.reviewer_command") and embeds_prompt(command):
            yield (
                f"{key} has {{prompt}} inside a longer argument, where it could run as code. So the prompt goes to "
                "standard input and a file, and the argument says where. Make {prompt} an argument of its own"
            )
    for name in loop.missing(*loop.skills):
        yield f"the skill {loop.folder / name} does not exist, so the prompt goes without it"


def describe(loop: LoopFile) -> dict[str, str]:
    limits = {name: getattr(loop, name) for name in ("max_iterations", "max_seconds", "max_tokens", "max_cost_usd")}
    signal = loop.junit_file or (loop.error_pattern.pattern if loop.error_pattern else "the exit status")
    done = "the checks pass" + (", and the agent says GOAL-REACHED" if waits_for_agent(loop) else "")
    has_checks = loop.verify or loop.review or loop.evaluate
    plan = {
        "loop": loop.name,
        "goal": loop.goal,
        "folder": f"{loop.work_folder}{', in a new worktree' if loop.isolation == 'worktree' else ''}",
        **{key: shlex.join(command) for key, command in loop.commands.items()},
        "prompt from": ", ".join(filter(None, (*loop.skills, loop.ledger, loop.prompt_file))),
        "error signal": signal if has_checks else "",
        "done when": done if has_checks else "never, as nothing checks the work",
        "limits": ", ".join(f"{name} = {value:.16g}" for name, value in limits.items() if value),
        "hands back on": ", ".join(loop.handback_on),
        "owner": loop.owner,
    }
    return {label: text for label, text in plan.items() if text}
