"""`loopguard tune`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from ..._core.checks import PolicyError
from ..._guard.policy_file import policy_path, resolve_policy
from ..._system.toml import read_toml
from ..output import fail, note

commands = typer.Typer()

# The middle of the range in which benchmarks/tune.py meets its target on resampled data.
DEFAULT_MISS_COST = 30.0
_LOWEST_RATE, _HIGHEST_RATE = 1e-6, 0.15


@commands.command()
def tune(
    files: Annotated[list[str], typer.Argument(metavar="FILE", help="Journals, and any file that replay reads.")],
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The policy file to write. Without it, nothing is written.")
    ] = None,
    policy: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The current policy file. Defaults to LOOPGUARD_POLICY.")
    ] = None,
    false_stop_rate: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="Tune agents, to stop at most this share of successful runs, such as 0.02."),
    ] = None,
    miss_cost: Annotated[
        float,
        typer.Option(metavar="N", help="For scored loops: how many iterations an abandoned improvement is worth."),
    ] = DEFAULT_MISS_COST,
    force: Annotated[bool, typer.Option("--force", help="Replace the output file if it exists.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line, for each loop name.")] = False,
) -> None:
    """Learn from recorded runs when to stop each scored loop or, with --false-stop-rate, each agent."""
    from .agents.cli import tune_agents
    from .policy_text import policy_text, read_text, write_policy
    from .scored.cli import tune_scored

    if not math.isfinite(miss_cost) or miss_cost < 0:
        fail(f"--miss-cost must be a number of iterations, 0 or more, not {miss_cost:g}.")
    if false_stop_rate is not None and not _LOWEST_RATE <= false_stop_rate <= _HIGHEST_RATE:
        fail(
            f"--false-stop-rate must be a share above 0 and at most {_HIGHEST_RATE}, such as 0.02 for 2%, "
            f"not {false_stop_rate:g}."
        )
    if false_stop_rate is not None and miss_cost != DEFAULT_MISS_COST:
        fail("--false-stop-rate is for agents and --miss-cost for scored loops. Run tune once with each.")
    if output is not None:
        _check_output(output, files, may_replace=force)
    settings = resolve_policy(policy)
    source = policy_path(policy) if output else None
    if source and Path(source).is_fifo():
        fail(f"{source} is a pipe, and --output needs to read the current policy again. Save it in a file.")
    current, text = (read_toml(Path(source)), read_text(Path(source))) if source else ({}, "")
    if false_stop_rate is None:
        tuned = tune_scored(files, settings, current, miss_cost, as_json)
    else:
        tuned = tune_agents(files, settings, current, false_stop_rate, as_json)
    if output is None:
        note("To write this as a policy, add --output loopguard.toml.")
        return
    try:
        write_policy(output, policy_text(text, tuned))
    except (OSError, PolicyError) as error:
        fail(f"Cannot write {output}: {getattr(error, 'strerror', None) or error}.")
    to_enforce = ', and the mode to "enforce"' if settings.mode == "observe" else ""
    note(f"Wrote {output}. To use it, set LOOPGUARD_POLICY to its path{to_enforce}.")


def _check_output(output: Path, files: Sequence[str], *, may_replace: bool) -> None:
    try:
        if output.is_dir():
            fail(f"{output} is a directory. Give --output a file, such as {output / 'loopguard.toml'}.")
        if not output.parent.is_dir():
            fail(f"Cannot write {output}: there is no directory {output.parent}.")
        if output.is_file() and any(Path(each).exists() and output.samefile(each) for each in files):
            fail(f"{output} is one of the recordings. Give --output another file.")
        if output.is_file() and not may_replace:
            fail(f"{output} exists already. Give --output another file, or add --force to replace it.")
    except OSError as error:
        fail(f"Cannot use {error.filename}: {error.strerror}.")
