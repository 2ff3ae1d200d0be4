"""`loopguard demo`."""

import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from ..output import fail, note, print_json, stdout, warn

commands = typer.Typer()

_DASHBOARD_PAUSE_SECONDS = 0.8


@commands.command()
def demo(
    dashboard: Annotated[
        bool, typer.Option("--dashboard", help="Run the loops slowly, and watch them in a browser.")
    ] = False,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The dashboard's port; 0 takes a free one.")] = 8765,
    journal: Annotated[
        Path | None, typer.Option(envvar="LOOPGUARD_JOURNAL", metavar="FILE", help="Append the loops' events here.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each loop.")] = False,
) -> None:
    """Watch the guard judge four agents and four solvers. It needs no key and no network.

    With OTEL_EXPORTER_OTLP_ENDPOINT set, it exports their traces and metrics too.
    """
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        fail("OTEL_SDK_DISABLED is set, and the demo needs the SDK's spans. Unset it.")
    if not dashboard:
        _run_loops(journal, as_json)
        return
    from ..._server.dashboard import running_dashboard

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

    results = []
    with guarded_provider("loopguard-demo", scenarios.POLICY, journal, note, warn) as provider:
        if not as_json:
            stdout.print(view.INTRODUCTION)
        for result in scenarios.run_scenarios(provider, pause_seconds):
            results.append(result)
            if as_json:
                print_json(view.as_json(result))
                sys.stdout.flush()
            else:
                stdout.print(view.card(result, ascii_only=stdout.options.ascii_only))
        if not as_json:
            stdout.print(view.total(results))
