"""`loopguard demo`."""

import contextlib
import os
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from ..._server.dashboard import running_dashboard
from ..journal_option import JournalOption
from ..output import JsonOption, fail, note, warn

commands = typer.Typer()

_DASHBOARD_PAUSE_SECONDS = 0.8


@commands.command()
def demo(
    dashboard: Annotated[bool, typer.Option("--dashboard", help="Run them slowly, and watch in a browser.")] = False,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The dashboard's port; 0 takes a free one.")] = 8765,
    journal: JournalOption = None,
    as_json: JsonOption = False,
) -> None:
    """Watch the guard judge four agents and four solvers. It needs no key and no network.

    With OTEL_EXPORTER_OTLP_ENDPOINT set, it exports their traces and metrics too.
    """
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        fail("OTEL_SDK_DISABLED is set, and the demo needs the SDK's spans. Unset it.")
    if not dashboard:
        _run_loops(journal, as_json)
        return
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        if journal is None:
            journal = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="loopguard-demo-")), "demo.jsonl")
        url = stack.enter_context(running_dashboard(journal, host="127.0.0.1", port=port))
        note(f"The dashboard is at {url}", "bold")
        note("")
        _run_loops(journal, as_json, _DASHBOARD_PAUSE_SECONDS)
        note(f"The dashboard stays at {url} until you press Ctrl-C.")
        while True:
            time.sleep(3600)


def _run_loops(journal: Path | None, as_json: bool, pause_seconds: float = 0.0) -> None:
    from ..telemetry import guarded_provider
    from . import scenarios, view

    with guarded_provider("loopguard-demo", scenarios.POLICY, journal, note, warn) as provider:
        (view.show_as_json if as_json else view.show)(scenarios.run_scenarios(provider, pause_seconds))
