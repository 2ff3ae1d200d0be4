"""`loopguard stop`, `reset`, `resume` and `quotas`: operating running loops, through Redis or `loopguard serve`."""

import os
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from .._core.budget import Grant
from .._core.words import amount_words
from .._guard.core import Verb
from .._guard.ids import parse_trace_id
from .._sources.values import to_loop_id
from .output import ACTION_STYLES, JsonOption, fail, plain, plain_table, print_json, say, stdout, warn

if TYPE_CHECKING:
    from .servers import Redis, Serve

commands = typer.Typer()

_TraceId = Annotated[str | None, typer.Argument(metavar="TRACE_ID", help="The trace, in hex.", show_default=False)]
_LoopId = Annotated[
    str | None, typer.Option(help="One loop, in place of a trace: its loopguard.id, or the id that is printed for it.")
]
_RedisUrl = Annotated[
    str | None, typer.Option(help="The agents' server. Or set LOOPGUARD_REDIS_URL, which keeps a password out of ps.")
]
_ServeUrl = Annotated[str | None, typer.Option(help="loopguard serve, in place of Redis. Or set LOOPGUARD_SERVE_URL.")]
_Token = Annotated[str | None, typer.Option(envvar="LOOPGUARD_TOKEN", help="The token of loopguard serve.")]


@commands.command("stop", help="Stop a trace's loops, or one loop, in every process that has them.")
@commands.command("reset", help="Lift a stop and start afresh: history, best iteration and budgets.")
def stop_or_reset(
    context: typer.Context,
    trace_id: _TraceId = None,
    loop_id: _LoopId = None,
    redis_url: _RedisUrl = None,
    serve_url: _ServeUrl = None,
    token: _Token = None,
    as_json: JsonOption = False,
) -> None:
    server = _server(redis_url, serve_url, token)
    done, decision = server.command(cast(Verb, context.info_name), _key(trace_id, loop_id), Grant())
    if as_json:
        print_json(decision)
    else:
        say(done)


@commands.command()
def resume(
    trace_id: _TraceId = None,
    loop_id: _LoopId = None,
    extra_cost_usd: Annotated[float, typer.Option(help="Raise the cost limit by this much.")] = 0,
    extra_tokens: Annotated[int, typer.Option(help="Raise the token limit by this much.")] = 0,
    extra_steps: Annotated[int, typer.Option(help="Raise the step limit by this much.")] = 0,
    extra_iterations: Annotated[int, typer.Option(help="Raise the iteration limit by this much.")] = 0,
    extra_seconds: Annotated[float, typer.Option(help="Allow this much more time.")] = 0,
    quota: Annotated[str | None, typer.Option(help="In place of a loop, a quota from `loopguard quotas`.")] = None,
    key: Annotated[str | None, typer.Option(help="With --quota: whose share, such as a user's id.")] = None,
    redis_url: _RedisUrl = None,
    serve_url: _ServeUrl = None,
    token: _Token = None,
    as_json: JsonOption = False,
) -> None:
    """Lift a stop and keep the totals and the best iteration. It can grant more budget, or more of a quota."""
    server = _server(redis_url, serve_url, token)
    grant = Grant(
        cost_usd=extra_cost_usd,
        tokens=extra_tokens,
        steps=extra_steps,
        iterations=extra_iterations,
        seconds=extra_seconds,
    )
    if quota is None and key is None:
        done, decision = server.command("resume", _key(trace_id, loop_id), grant)
        if as_json:
            print_json(decision)
        else:
            say(done)
    elif quota is None or trace_id is not None or loop_id is not None:
        fail("give a loop, or else --quota with its --key")
    elif not (grant.cost_usd or grant.tokens or grant.steps):
        fail("say how much more: give --extra-cost-usd, --extra-tokens or --extra-steps")
    else:
        rows = server.grant_to_quota(quota, key or "", grant)
        if as_json:
            print_json(*rows)
        else:
            _print_quotas(rows)


@commands.command()
def quotas(
    quota: Annotated[str | None, typer.Option(help="Only the quota of this name.")] = None,
    key: Annotated[str | None, typer.Option(help="Only this key, such as a user's id.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="The most rows to show.")] = 50,
    redis_url: _RedisUrl = None,
    serve_url: _ServeUrl = None,
    token: _Token = None,
    as_json: JsonOption = False,
) -> None:
    """Show who has used what of each quota, nearest to a limit first."""
    rows = _server(redis_url, serve_url, token).quotas()
    rows = [row for row in rows if quota in (None, row["quota"]) and key in (None, row["key"])]
    if as_json:
        print_json(*rows[:limit])
    else:
        _print_quotas(rows[:limit])
    if len(rows) > limit:
        warn(f"These are the first {limit:,} of {len(rows):,}. For more, raise --limit.")


def _server(redis_url: str | None, serve_url: str | None, token: str | None) -> "Redis | Serve":
    """An option comes before a variable, and Redis before serve."""
    from .servers import Redis, Serve

    if redis_url and serve_url:
        fail("give --redis-url or --serve-url, not both")
    if not (redis_url or serve_url):
        redis_url, serve_url = os.environ.get("LOOPGUARD_REDIS_URL"), os.environ.get("LOOPGUARD_SERVE_URL")
    if not (redis_url or serve_url):
        fail(
            "LOOPGUARD_REDIS_URL is not set. Set it, or --redis-url, to the Redis server that your agents use. "
            "If they report to loopguard serve, give --serve-url."
        )
    return Redis(redis_url) if redis_url else Serve(serve_url or "", token)


def _key(trace_id: str | None, loop_id: str | None) -> int | str:
    if (trace_id is None) == (loop_id is None):
        fail("give a TRACE_ID or --loop-id, one of the two")
    try:
        key = to_loop_id(loop_id) if trace_id is None else parse_trace_id(trace_id)
    except ValueError:
        fail(f"{str(trace_id)[:80]!r} is not a trace id, which is up to 32 hex digits. For a loop id, use --loop-id.")
    return key or fail("that id names no loop: it is empty, or all zeros")


def _print_quotas(rows: list[dict[str, Any]]) -> None:
    table = plain_table("Quota", "Key", ">Used", ">Limit", ">Share", "Renews (UTC)")
    for row in rows:
        used, limit = (plain(amount_words(row[name], row["unit"])) for name in ("used", "limit"))
        share = plain(f"{int(row['share'] * 100)}%", ACTION_STYLES["stop"] if row["share"] >= 1 else "")
        renews = row["renews_at"][:16].replace("T", " ") if row["renews_at"] else "never"
        table.add_row(plain(row["quota"]), plain(row["key"] or "(all)"), used, limit, share, plain(renews))
    stdout.print(table if rows else "No use of a quota was found in the present windows.")
