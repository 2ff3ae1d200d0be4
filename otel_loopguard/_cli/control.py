"""`loopguard stop` and `loopguard reset`: the operator's brake on loops that are shared through Redis."""

from __future__ import annotations

from typing import Annotated, Literal

import typer

from .output import fail, plain, print_json, stdout, warn

commands = typer.Typer()

_WAIT_SECONDS = 5.0

_TraceId = Annotated[str | None, typer.Argument(metavar="TRACE_ID", help="The trace, in hex.", show_default=False)]
_LoopId = Annotated[str | None, typer.Option("--loop-id", help="The loop with this loopguard.id, in place of a trace.")]
_RedisUrl = Annotated[
    str | None,
    typer.Option(
        "--redis-url",
        envvar="LOOPGUARD_REDIS_URL",
        help="The server that the agents use. Put a URL with a password in the variable, where ps does not show it.",
    ),
]
_Json = Annotated[bool, typer.Option("--json", help="Print the decision afterwards as JSON.")]


@commands.command()
def stop(
    trace_id: _TraceId = None, loop_id: _LoopId = None, redis_url: _RedisUrl = None, as_json: _Json = False
) -> None:
    """Stop a trace's loops in every process that shares the Redis server."""
    _send("brake", trace_id, loop_id, redis_url, as_json=as_json)


@commands.command()
def reset(
    trace_id: _TraceId = None, loop_id: _LoopId = None, redis_url: _RedisUrl = None, as_json: _Json = False
) -> None:
    """Lift a stop and start a trace's loops afresh, in every process that shares the Redis server."""
    _send("reset", trace_id, loop_id, redis_url, as_json=as_json)


def _send(
    kind: Literal["brake", "reset"], trace_id: str | None, loop_id: str | None, url: str | None, *, as_json: bool
) -> None:
    from .._engine.checks import PolicyError
    from .._stores.memory import DEFAULT_EXPIRY_SECONDS
    from .._stores.redis.client import LogClient

    key = _key(trace_id, loop_id)
    if not url:
        fail("LOOPGUARD_REDIS_URL is not set. Set it, or --redis-url, to the Redis server that your agents use.")
    try:
        client = LogClient(url, _ignore, lambda: DEFAULT_EXPIRY_SECONDS, _WAIT_SECONDS)
    except PolicyError as error:
        fail(error)
    syncer, subject = client.syncer, f"trace {key:032x}" if isinstance(key, int) else f"loop {key}"
    if not client.sync([key]) or syncer.failure:
        fail(f"Redis at {syncer.connection.address} cannot be used ({syncer.failure}), so nothing was changed.")
    tree = client.find(key)
    keys = dict.fromkeys([key, *(loop.key for loop in (tree.listed.values() if tree else ()))])
    for each in keys:
        client.append(each, kind)
    if not client.sync(keys):
        fail(f"Redis at {syncer.connection.address} did not confirm it ({syncer.failure}). Run the command again.")
    if tree is None:
        holds = " The stop holds for whatever uses that id later." if kind == "brake" else ""
        warn(f"Redis knows nothing of {subject}. Check the id, the database and LOOPGUARD_REDIS_PREFIX.{holds}")
    if as_json:
        print_json(client.decision(key).to_dict())
    else:
        stdout.print(plain(f"{'Stopped' if kind == 'brake' else 'Reset'} {subject}."), soft_wrap=True)
    client.close()


def _key(trace_id: str | None, loop_id: str | None) -> int | str:
    from .._sources.questions import parse_trace_id
    from .._sources.values import to_label

    if (trace_id is None) == (loop_id is None):
        fail("give a TRACE_ID or --loop-id, one of the two")
    try:
        key = to_label(loop_id) if trace_id is None else parse_trace_id(trace_id)
    except ValueError:
        fail(f"{str(trace_id)[:80]!r} is not a trace id, which is up to 32 hex digits. For a loop id, use --loop-id.")
    return key or fail("that id names no loop: it is empty, or all zeros")


def _ignore(*_: object) -> None:
    """This process has no spans and no outputs, and says itself what went wrong."""
