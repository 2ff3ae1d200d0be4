"""`loopguard demo`."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from .output import fail, plain, print_json, stderr, stdout, warn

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
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        if journal is None:
            journal = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="loopguard-demo-")), "demo.jsonl")
        url = _start_dashboard(stack, journal, port)
        stderr.print(plain(f"The dashboard is at {url}", "bold"), end="\n\n", soft_wrap=True)
        _run_loops(journal, as_json, _DASHBOARD_PAUSE_SECONDS)
        stderr.print(plain(f"The dashboard stays at {url} until you press Ctrl-C."), soft_wrap=True)
        while True:
            time.sleep(3600)


def _start_dashboard(stack: contextlib.ExitStack, journal: Path, port: int) -> str:
    from .._server.dashboard import running_dashboard
    from .._server.hosting import ServerError

    try:
        return stack.enter_context(running_dashboard(journal, host="127.0.0.1", port=port))
    except ServerError as error:
        fail(error)


def _run_loops(journal: Path | None, as_json: bool, pause_seconds: float = 0.0) -> None:
    from .._demo import scenarios, view
    from .telemetry import Telemetry

    try:
        telemetry = Telemetry("loopguard-demo")
        guard = scenarios.add_guard(telemetry.tracer_provider, telemetry.meter_provider, journal)
    except (ValueError, OSError, ImportError) as error:
        fail(error)
    outcomes = []
    try:
        if not as_json:
            stdout.print(view.introduction())
        for outcome in scenarios.run_scenarios(telemetry.tracer_provider, pause_seconds):
            outcomes.append(outcome)
            if as_json:
                print_json(view.as_json(outcome))
                sys.stdout.flush()
            else:
                stdout.print(view.card(outcome, ascii_only=stdout.options.ascii_only))
        if not as_json:
            stdout.print(view.total(outcomes))
    finally:
        guard.force_flush()  # first, so that a dead endpoint cannot hold up the journal
        telemetry.close()
    for is_delivered, line in telemetry.reports():
        if is_delivered:
            stderr.print(plain(line), soft_wrap=True)
        else:
            warn(line)
