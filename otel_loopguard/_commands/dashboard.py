"""`loopguard dashboard`."""

import os
from typing import Annotated

import typer

from .journal_option import JournalOption, journal_path
from .output import fail, note, warn

commands = typer.Typer()

HostOption = Annotated[str, typer.Option("--host", help="The address to listen on. Beyond loopback it needs a token.")]
PortOption = Annotated[int, typer.Option("--port", help="The port to listen on. 0 takes a free one.")]
TokenOption = Annotated[
    str | None,
    typer.Option("--token", envvar="LOOPGUARD_TOKEN", help="A secret that every browser and program must give."),
]
TraceUrlOption = Annotated[
    str | None,
    typer.Option(
        "--trace-url",
        envvar="LOOPGUARD_TRACE_URL",
        metavar="URL",
        help="Where a trace opens, such as http://localhost:16686/trace/{trace_id}.",
    ),
]
AllowWritesOption = Annotated[
    bool,
    typer.Option("--allow-writes", help="Let the page mark, stop and resume loops, although there is no token."),
]


@commands.command()
def dashboard(
    journal: JournalOption = None,
    host: HostOption = "127.0.0.1",
    port: PortOption = 8765,
    token: TokenOption = None,
    trace_url: TraceUrlOption = None,
    allow_writes: AllowWritesOption = False,
    redis_url: Annotated[
        str | None,
        typer.Option(help="The Redis server that the agents share, for Stop and Resume. Or set LOOPGUARD_REDIS_URL."),
    ] = None,
) -> None:
    """Watch a journal's loops live, in a browser. With no journal, those of your coding agents."""
    from .._server.dashboard import dashboard_app
    from .._server.hosting import bind, serve, url_of
    from .hook.files import journal_file, state_file
    from .hook.guard import control_hooked_loop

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
    listener = bind(host, port)
    if not path.exists():
        warn(f"{path} does not exist yet. Its loops will show once a program writes to it.")
        if journal is None:
            note("For a coding agent's loops, run `loopguard install AGENT`. For a program's, give --journal FILE.")
    note(f"The dashboard of {path} is at {url_of(listener)} (Ctrl-C ends it)")
    serve(app, listener)
