"""`loopguard init`."""

import json
import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from ..output import say
from .loop_file import LoopError
from .records import LEDGER_HEADING

commands = typer.Typer()

_LOOP = """\
name = {name}
goal = "Make the tests pass."
workdir = {workdir}  # where the commands run. Other paths start at this file's folder

[trigger]
type = "schedule"   # `loopguard schedule install` puts it in cron; `loopguard run` runs it now
cron = "0 3 * * *"
max_iterations = 15

[isolation]
mode = "worktree"   # each iteration is a commit, away from your own files. Or "none"

[skills]
files = ["skills/project.md"]

[act]
# Any agent's command. It runs without a shell, and {{prompt}} becomes one argument.
command = "claude -p {{prompt}} --output-format json --permission-mode acceptEdits"
prompt_file = "prompts/act.md"
reports_usage = true  # it prints its tokens and cost as JSON. Set false if yours does not

[verify]
# A count of failures lets a stalled or worsening loop stop early. error_pattern can give one too.
command = "pytest -q --junitxml=junit.xml"
junit_file = "junit.xml"

[memory]
file = "memory/ledger.md"
trace_file = "memory/trace.jsonl"  # all that the commands print, secrets too. memory/.gitignore keeps it out of git

[budget]
max_seconds = 1800
max_cost_usd = 5.0

[handback]
owner = {owner}
on = ["goal-reached", "budget-exceeded", "needs-human"]
# notify = "mail -s loopguard you@example.com"  # gets one line of status on standard input
"""

_SKILL = """\
# About this project

The agent reads this file in every iteration. Write here what a new colleague would need: how to build and
test, the conventions to follow, and the files to leave alone.
"""

_PROMPT = """\
Fix the cause of one or more failing tests. Do not delete, skip or weaken a test.
The ledger lists what earlier iterations tried: do not repeat what failed.
Begin your answer with one line that says what you changed.
If you cannot go on without a person, print NEEDS-HUMAN and the reason.
"""


@commands.command()
def init(folder: Annotated[Path, typer.Argument(metavar="NAME", help="The loop's name, and its new folder.")]) -> None:
    """Write a complete loop around an agent's command. It overwrites nothing."""
    place = Path(os.path.realpath(folder))
    name = place.name
    workdir = os.path.relpath(Path.cwd(), place) if place.is_relative_to(Path.cwd()) else ".."
    if not name.strip() or not name.isprintable():
        raise LoopError(f"{str(folder)!r} cannot name a loop. Use a plain name, such as fix-tests")
    user = os.environ.get("USER", "").strip()
    owner = user if user and user.isprintable() else "maintainers"
    files = {
        folder / "loop.toml": _LOOP.format(name=_quoted(name), owner=_quoted(owner), workdir=_quoted(workdir)),
        folder / "skills" / "project.md": _SKILL,
        folder / "prompts" / "act.md": _PROMPT,
        folder / "memory" / "ledger.md": LEDGER_HEADING,
        folder / "memory" / ".gitignore": "trace.jsonl\n",
    }
    for path in files:
        if os.path.lexists(path):
            raise LoopError(f"{path} exists already, so nothing was written. Choose another name")
    try:
        for path in files:
            path.parent.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise LoopError(f"cannot write {error.filename} ({error.strerror})") from None
    say(f"Wrote {folder / 'loop.toml'}. Put your agent and your tests in [act] and [verify], then:")
    say(f"  loopguard run {shlex.quote(str(folder / 'loop.toml'))} --dry-run")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
