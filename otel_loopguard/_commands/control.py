"""`loopguard stop`, `reset`, `resume` and `quotas`: operating running loops, through Redis or `loopguard serve`."""

from __future__ import annotations

import os
from dataclasses import asdict
from time import time_ns
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from .._core.budget import Grant
from .._core.words import amount_words
from .output import ACTION_STYLES, fail, plain, plain_table, print_json, say, stdout, warn

if TYPE_CHECKING:
    from .._guard.core import Verb

commands = typer.Typer()

_DONE = {"stop": "Stopped", "reset": "Reset", "resume": "Resumed"}

_TraceId = Annotated[str | None, typer.Argument(metavar="TRACE_ID", help="The trace, in hex.", show_default=False)]
_LoopId = Annotated[
    str | None,
    typer.Option(
        "--loop-id", help="One loop, in place of a trace: its loopguard.id, or the id that is printed for it."
    ),
]
_RedisUrl = Annotated[
    str | None,
    typer.Option(
        "--redis-url",
        help="The server that the agents use. Put a URL with a password in LOOPGUARD_REDIS_URL, where ps does not "
        "show it.",
    ),
]
_ServeUrl = Annotated[
    str | None,
    typer.Option("--serve-url", help="The address of loopguard serve, in place of Redis. Or set LOOPGUARD_SERVE_URL."),
]
_Token = Annotated[str | None, typer.Option("--token", envvar="LOOPGUARD_TOKEN", help="The token of loopguard serve.")]
_Json = Annotated[bool, typer.Option("--json", help="Print the decision afterwards as JSON.")]


class _Server(NamedTuple):
    url: str
    is_redis: bool
    token: str | None


class _Result(NamedTuple):
    subject: str
    is_known: bool
    was_running: bool
    decision: dict[str, Any]


@commands.command()
def stop(
    trace_id: _TraceId = None,
    loop_id: _LoopId = None,
    redis_url: _RedisUrl = None,
    serve_url: _ServeUrl = None,
    token: _Token = None,
    as_json: _Json = False,
) -> None:
    """Stop a trace's loops, or one loop, in every process that has them."""
    _command("stop", trace_id, loop_id, _server(redis_url, serve_url, token), as_json=as_json)


@commands.command()
def reset(
    trace_id: _TraceId = None,
    loop_id: _LoopId = None,
    redis_url: _RedisUrl = None,
    serve_url: _ServeUrl = None,
    token: _Token = None,
    as_json: _Json = False,
) -> None:
    """Lift a stop and start afresh: history, best iteration and budgets."""
    _command("reset", trace_id, loop_id, _server(redis_url, serve_url, token), as_json=as_json)


@commands.command()
def resume(
    trace_id: _TraceId = None,
    loop_id: _LoopId = None,
    extra_cost_usd: Annotated[float, typer.Option(help="Raise the cost limit by this much.")] = 0,
    extra_tokens: Annotated[int, typer.Option(help="Raise the token limit by this much.")] = 0,
    extra_steps: Annotated[int, typer.Option(help="Raise the step limit by this much.")] = 0,
    extra_iterations: Annotated[int, typer.Option(help="Raise the iteration limit by this much.")] = 0,
    extra_seconds: Annotated[float, typer.Option(help="Allow this much more time.")] = 0,
    quota: Annotated[
        str | None, typer.Option(help="In place of a loop, give more of this quota, as `loopguard quotas` names it.")
    ] = None,
    key: Annotated[str | None, typer.Option(help="With --quota: whose share, such as a user's id.")] = None,
    redis_url: _RedisUrl = None,
    serve_url: _ServeUrl = None,
    token: _Token = None,
    as_json: _Json = False,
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
        _command("resume", trace_id, loop_id, server, grant, as_json=as_json)
    elif quota is None or trace_id is not None or loop_id is not None:
        fail("give a loop, or else --quota with its --key")
    else:
        _grant_to_quota(server, quota, key or "", grant, as_json=as_json)


@commands.command()
def quotas(
    quota: Annotated[str | None, typer.Option(help="Only the quota of this name.")] = None,
    key: Annotated[str | None, typer.Option(help="Only this key, such as a user's id.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="The most rows to show.")] = 50,
    redis_url: _RedisUrl = None,
    serve_url: _ServeUrl = None,
    token: _Token = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
) -> None:
    """Show who has used what of each quota, nearest to a limit first."""
    rows = _quota_rows(_server(redis_url, serve_url, token))
    rows = [row for row in rows if quota in (None, row["quota"]) and key in (None, row["key"])]
    if rows or as_json:
        _print_quotas(rows[:limit], as_json=as_json)
    else:
        stdout.print("No use of a quota was found in the present windows.")
    if len(rows) > limit:
        warn(f"These are the first {limit:,} of {len(rows):,}. For more, raise --limit.")


def _server(redis_url: str | None, serve_url: str | None, token: str | None) -> _Server:
    """An option comes before a variable, and Redis before serve."""
    if redis_url and serve_url:
        fail("give --redis-url or --serve-url, not both")
    if not (redis_url or serve_url):
        redis_url, serve_url = os.environ.get("LOOPGUARD_REDIS_URL"), os.environ.get("LOOPGUARD_SERVE_URL")
    url = (
        redis_url
        or serve_url
        or fail(
            "LOOPGUARD_REDIS_URL is not set. Set it, or --redis-url, to the Redis server that your agents use. "
            "If they report to loopguard serve, give --serve-url."
        )
    )
    return _Server(url, bool(redis_url), token)


def _command(
    verb: Verb, trace_id: str | None, loop_id: str | None, server: _Server, grant: Grant | None = None, *, as_json: bool
) -> None:
    subject, is_known, was_running, decision = _send(verb, _key(trace_id, loop_id), server, grant)
    if not is_known:
        holds = " The stop holds for whatever uses that id later." if verb == "stop" else ""
        warn(f"Redis knows nothing of {subject}. Check the id, the database and LOOPGUARD_REDIS_PREFIX.{holds}")
    if as_json:
        print_json(decision)
    elif not is_known:
        say(f"No loop was {_DONE[verb].lower()}: {subject} was not found.")
    elif verb == "stop" and not was_running:
        say(f"No loop was running in {subject}. Later work in it is stopped.")
    elif verb == "resume" and decision["should_stop"]:
        still = f"{subject[0].upper()}{subject[1:]} is still stopped. {decision['message']}"
        say(f"{still} To go on, grant more with an --extra option.")
    elif verb == "resume" and not was_running:
        say(f"Resumed {subject}, but nothing runs in it. Only later work gains.")
    else:
        say(f"{_DONE[verb]} {subject}.")


def _send(verb: Verb, key: int | str, server: _Server, grant: Grant | None) -> _Result:
    if server.is_redis:
        from .._guard.redis_commands import send_command

        trace_id, loop_id = (key, None) if isinstance(key, int) else (None, key)
        outcome = send_command(server.url, verb, trace_id=trace_id, loop_id=loop_id, grant=grant)
        return _Result(outcome.subject, outcome.is_known, outcome.was_running, outcome.decision.to_dict())

    kind, text = ("trace", f"{key:032x}") if isinstance(key, int) else ("loop", key)
    reply = _call_serve(server, verb, {f"{kind}_id": text, **_extras(grant or Grant())}, "should_stop")
    return _Result(f"{kind} {text}", is_known=True, was_running=True, decision=reply)


def _call_serve(server: _Server, route: str, body: dict[str, Any] | None, wanted: str) -> dict[str, Any]:
    from .serve_client import call_serve

    return call_serve(server.url, server.token, route, body, wanted)


def _extras(grant: Grant) -> dict[str, float]:
    return {f"extra_{name}": value for name, value in asdict(grant).items() if value}


def _key(trace_id: str | None, loop_id: str | None) -> int | str:
    from .._guard.ids import parse_trace_id
    from .._sources.values import to_loop_id

    if (trace_id is None) == (loop_id is None):
        fail("give a TRACE_ID or --loop-id, one of the two")
    try:
        key = to_loop_id(loop_id) if trace_id is None else parse_trace_id(trace_id)
    except ValueError:
        fail(f"{str(trace_id)[:80]!r} is not a trace id, which is up to 32 hex digits. For a loop id, use --loop-id.")
    return key or fail("that id names no loop: it is empty, or all zeros")


def _grant_to_quota(server: _Server, quota: str, key: str, grant: Grant, *, as_json: bool) -> None:
    from .._guard.redis_commands import grant_to_quota
    from .._stores.quota_rows import quota_rows

    if not (grant.cost_usd or grant.tokens or grant.steps):
        fail("say how much more: give --extra-cost-usd, --extra-tokens or --extra-steps")
    if server.is_redis:
        rows = quota_rows([grant_to_quota(server.url, quota, key, grant)], time_ns())
    else:
        rows = _call_serve(server, "resume", {"quota": quota, "key": key, **_extras(grant)}, "quotas")["quotas"]
    _print_quotas(rows, as_json=as_json)


def _quota_rows(server: _Server) -> list[dict[str, Any]]:
    if not server.is_redis:
        return list(_call_serve(server, "quotas", None, "quotas")["quotas"])

    from .._guard.redis_commands import read_quotas
    from .._stores.quota_rows import quota_rows

    return quota_rows(read_quotas(server.url), time_ns())


def _print_quotas(rows: list[dict[str, Any]], *, as_json: bool) -> None:
    if as_json:
        for row in rows:
            print_json(row)
        return
    table = plain_table("Quota", "Key", ">Used", ">Limit", ">Share", "Renews (UTC)")
    for row in rows:
        used, limit = (amount_words(row[name], row["unit"]) for name in ("used", "limit"))
        share = plain(f"{int(row['share'] * 100)}%", ACTION_STYLES["stop"] if row["share"] >= 1 else "")
        renews = row["renews_at"][:16].replace("T", " ") if row["renews_at"] else "never"
        table.add_row(
            plain(row["quota"]), plain(row["key"] or "(all)"), plain(used), plain(limit), share, plain(renews)
        )
    stdout.print(table)
