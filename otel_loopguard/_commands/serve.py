"""`loopguard dashboard`, and `loopguard serve`, which is the same page with a receiver of spans behind it."""

import gc
import logging
import os
from typing import Annotated

import typer

from .._server import hosting
from .._server.dashboard import dashboard_app
from .._system.faults import logger
from .hook.files import journal_file, state_file
from .hook.guard import control_hooked_loop
from .journal_option import JournalOption, journal_path
from .output import fail, note, warn
from .policy_option import PolicyOption

commands = typer.Typer()

_MIB = 2**20
_OBJECTS_BETWEEN_COLLECTIONS = 50_000

_Host = Annotated[str, typer.Option(help="The address to listen on. Beyond loopback it needs a token.")]
_Port = Annotated[int, typer.Option(help="The port to listen on. 0 takes a free one.")]
_Token = Annotated[str | None, typer.Option(envvar="LOOPGUARD_TOKEN", help="A secret that every client must give.")]
_TraceUrl = Annotated[
    str | None,
    typer.Option(
        envvar="LOOPGUARD_TRACE_URL",
        metavar="URL",
        help="Where a trace opens, such as http://localhost:16686/trace/{trace_id}.",
    ),
]
_AllowWrites = Annotated[
    bool, typer.Option("--allow-writes", help="Let the page mark, stop and resume loops, although there is no token.")
]


class _Warnings(logging.Handler):
    """What the guard logs can quote a sender's text."""

    def emit(self, record: logging.LogRecord) -> None:
        warn(self.format(record))


@commands.command()
def dashboard(
    journal: JournalOption = None,
    host: _Host = "127.0.0.1",
    port: _Port = 8765,
    token: _Token = None,
    trace_url: _TraceUrl = None,
    allow_writes: _AllowWrites = False,
    redis_url: Annotated[
        str | None, typer.Option(help="The agents' Redis server, for Stop and Resume. Or set LOOPGUARD_REDIS_URL.")
    ] = None,
) -> None:
    """Watch a journal's loops live, in a browser. With no journal, those of your coding agents."""
    path = journal_path(journal or journal_file())
    control = control_hooked_loop if path == state_file("journal.jsonl") else None
    if path.is_dir():
        fail(f"The journal {path} is a folder. Give the file.")
    if allow_writes or token:
        redis_url = redis_url or os.environ.get("LOOPGUARD_REDIS_URL")
    elif redis_url:
        fail("--redis-url is for stopping and resuming loops, so it needs --allow-writes or a token.")
    app = dashboard_app(
        path,
        host=host,
        token=token,
        trace_url=trace_url,
        allow_writes=allow_writes,
        redis_url=redis_url,
        control=control,
    )
    listener = hosting.bind(host, port)
    if not path.exists():
        warn(f"{path} does not exist yet. Its loops will show once a program writes to it.")
        if journal is None:
            note("For a coding agent's loops, run `loopguard install AGENT`. For a program's, give --journal FILE.")
    note(f"The dashboard of {path} is at {hosting.url_of(listener)} (Ctrl-C ends it)")
    hosting.serve(app, listener)


@commands.command()
def serve(
    host: _Host = "127.0.0.1",
    port: _Port = 8765,
    token: _Token = None,
    policy: PolicyOption = None,
    journal: JournalOption = None,
    redis_url: Annotated[
        str | None,
        typer.Option(envvar="LOOPGUARD_REDIS_URL", metavar="URL", help="Share loops with other replicas and agents."),
    ] = None,
    trace_url: _TraceUrl = None,
    allow_writes: _AllowWrites = False,
    max_body_mb: Annotated[int, typer.Option(min=1, help="The largest request, unpacked, in MiB.")] = 20,
    max_loops: Annotated[int, typer.Option(min=1, help="How many traces with loops to remember.")] = 10_000,
    max_memory_mb: Annotated[int, typer.Option(min=1, help="MiB of log events to keep for their spans.")] = 64,
    expiry_seconds: Annotated[int, typer.Option(min=1, max=10**8, help="How long an ended loop is kept.")] = 3600,
) -> None:
    """Judge loops in any language: take spans over OTLP/HTTP, and answer whether to stop."""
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
