"""`loopguard serve`."""

from __future__ import annotations

import gc
import logging
from typing import Annotated

import typer

from .dashboard import AllowWritesOption, HostOption, PortOption, TokenOption, TraceUrlOption
from .journal_option import JournalOption, journal_path
from .output import note, warn
from .policy_option import PolicyOption

commands = typer.Typer()

_MIB = 2**20
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


class _Warnings(logging.Handler):
    """What the guard logs can quote a sender's text."""

    def emit(self, record: logging.LogRecord) -> None:
        warn(self.format(record))


@commands.command()
def serve(
    host: HostOption = "127.0.0.1",
    port: PortOption = 8765,
    token: TokenOption = None,
    policy: PolicyOption = None,
    journal: JournalOption = None,
    redis_url: Annotated[
        str | None,
        typer.Option(envvar="LOOPGUARD_REDIS_URL", metavar="URL", help="Share loops with other replicas and agents."),
    ] = None,
    trace_url: TraceUrlOption = None,
    allow_writes: AllowWritesOption = False,
    max_body_mb: Annotated[int, typer.Option(min=1, help="The largest request, unpacked, in MiB.")] = 20,
    max_loops: Annotated[int, typer.Option(min=1, help="How many traces with loops to remember.")] = 10_000,
    max_memory_mb: Annotated[int, typer.Option(min=1, help="MiB of log events to keep for their spans.")] = 64,
    expiry_seconds: Annotated[
        int, typer.Option(min=1, max=10**8, help="How long a finished loop stays readable.")
    ] = 3600,
) -> None:
    """Judge loops in any language: take spans over OTLP/HTTP, and answer whether to stop."""
    from .._server import hosting
    from .._system.faults import logger

    hosting.require_extra()
    from .._server.receiver_app import Bounds, receiver_app

    app = receiver_app(
        policy,
        Bounds(max_loops, expiry_seconds, max_memory_mb * _MIB),
        max_body_bytes=max_body_mb * _MIB,
        host=host,
        token=token,
        trace_url=trace_url,
        allow_writes=allow_writes,
        journal=journal and journal_path(journal),
        redis_url=redis_url,
    )
    listener = hosting.bind(host, port)
    url = hosting.url_of(listener)
    note(f"The dashboard is at {url} (Ctrl-C ends it)")
    note(f"Send spans to {url}/v1/traces, and ask {url}/v1/decisions/TRACE_ID")
    if not token:
        note("With no token, any program on this machine can stop, reset and resume loops.")
    logger.addHandler(_Warnings())
    # The loops that are kept make each collection slow, and hardly any of them is garbage.
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    hosting.serve(app, listener)
