"""What an operator does through Redis, from a process that has no loops. Each call makes a connection of its own."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from time import time_ns
from typing import Any, Literal, NamedTuple

from ..._engine.budget import Grant
from ..._engine.decision import Decision
from ..._engine.policy import Policy
from ..._engine.quota import Balance
from ..._loops.answers import Question, find_loop
from ..._loops.commands import commanded, resumed
from ..._loops.facts import MANUAL_STOP, ResetRequested, ResumeRequested, StopRequested
from ..._loops.identity import Account
from ..._loops.quotas import used_up
from ..._loops.reference import Key, LoopRef
from ..memory import DEFAULT_EXPIRY_SECONDS
from .client import LogClient
from .connection import Call, Connection
from .entries import decode_account
from .quotas import QuotaKey, decode_balance
from .scripts import HAS_TEXT, READ_QUOTA

Verb = Literal["stop", "reset", "resume"]

_WAIT_SECONDS = 5.0
_PRINTED_ID = re.compile(r"[0-9a-f]{8,32}")
_KEYS_IN_A_CALL = 200
_MAX_MATCHES = 8
_UNUSABLE = "Redis at {} cannot be used ({}), so nothing was changed."
_UNCONFIRMED = "Redis at {} did not confirm it ({}). See whether it took effect, and if not, try again."


class CommandError(Exception):
    """The command was not carried out, or not confirmed. The message says why, and what to do."""


class Outcome(NamedTuple):
    subject: str
    """Such as "loop job-17"."""
    is_known: bool
    was_running: bool
    decision: Decision
    """Afterwards."""


def send_command(
    url: str, verb: Verb, *, trace_id: int | None = None, loop_id: str | None = None, grant: Grant | None = None
) -> Outcome:
    """Stop, reset or resume a trace's loops, or one loop.

    `loop_id` is a `loopguard.id`, or any id that the guard prints. Giving its trace too saves a search.

    Raises:
        PolicyError: The URL is wrong.
        CommandError: The server cannot be used, or the id fits several loops.
    """
    with _client(url) as client:
        question = _question(client, trace_id, loop_id)
        find, own, now_ns = client.find, question.loop, question.now_ns
        tree = find(question.key)
        is_known = _has_loops(client, question.key)
        was_running = tree is not None and (own.address in tree.listed if own else bool(tree.listed))
        accounts: list[Account] = []
        if verb == "resume":
            loops = resumed(find, question, is_whole=own is None, is_by_id=True)
            accounts = _grant_to_quotas(client, loops, grant or Grant())
        else:
            loops = commanded(find, question, Policy(), is_by_id=True)
        for loop in loops:
            if verb == "resume":
                client.record(ResumeRequested(loop, now_ns, grant=grant or Grant()))
            elif verb == "stop":
                client.record(StopRequested(loop, now_ns, finding=MANUAL_STOP))
            else:
                client.record(ResetRequested(loop, now_ns))
        _sync(client, [question.key, *(loop.key for loop in loops), *accounts], _UNCONFIRMED)
        subject = own.id if own else question.key
        name = f"trace {subject:032x}" if isinstance(subject, int) else f"loop {subject}"
        return Outcome(name, is_known, was_running, client.decision(question.key, own))


def read_quotas(url: str) -> list[tuple[Account, Balance]]:
    """Each key's balance in its present window. Raises as `send_command` does."""
    connection, now_ns, balances = Connection(url), time_ns(), []
    with _failing_plainly(connection):
        for name, reply in _run_on_each(connection, "quota:", READ_QUOTA):
            account = decode_account(json.loads(reply[0])) if reply[0] else None
            if account is not None and QuotaKey.at(account, now_ns).name == name:
                balances.append((account, decode_balance(reply[1])))
    return balances


def grant_to_quota(url: str, label: str, key: str, grant: Grant) -> tuple[Account, Balance]:
    """Raise one key's limits until its window ends. Raises as `send_command` does."""
    accounts = (account for account, _ in read_quotas(url) if (account.quota.label, account.key) == (label, key))
    if (account := next(accounts, None)) is None:
        raise CommandError(f"{key!r} has used nothing of a quota named {label!r}. `loopguard quotas` lists them.")
    with _client(url) as client:
        client.quotas.grant(account, time_ns(), grant.use)
        _sync(client, [account], _UNCONFIRMED)
        return account, client.quotas.balance(account, time_ns())


def _client(url: str) -> closing[LogClient]:
    # What goes wrong is raised, so nothing need be reported.
    return closing(LogClient(url, lambda component, message: None, lambda: DEFAULT_EXPIRY_SECONDS, _WAIT_SECONDS))


def _sync(client: LogClient, keys: list[Key | Account], otherwise: str) -> None:
    if not client.sync(keys) or client.syncer.failure:
        client.syncer.close()
        raise CommandError(otherwise.format(client.syncer.connection.address, client.syncer.failure))


def _has_loops(client: LogClient, key: Key) -> bool:
    """A log may hold nothing but commands."""
    with client.lock:
        return any(loop.rank for loop in client.log(key).confirmed.logged.loops.values())


def _question(client: LogClient, trace_id: int | None, loop_id: str | None) -> Question:
    key = (trace_id or 0) if loop_id is None else loop_id
    _sync(client, [key], _UNUSABLE)
    # As a number, the 16 digits of a loop's id have lost any zeros in front.
    text = key.lower() if isinstance(key, str) else f"{key:08x}" if key < 1 << 32 else f"{key:016x}"
    if _has_loops(client, key) or not _PRINTED_ID.fullmatch(text) or (isinstance(key, int) and len(text) > 16):
        return Question(key, time_ns())
    found = _questions_by_printed_id(client, text, trace_id if loop_id else None)
    if len(found) > 1:
        raise CommandError(f"{text} fits several loops. Give a loop's whole id, or its trace id.")
    return found[0] if found else Question(key, time_ns())


def _questions_by_printed_id(client: LogClient, text: str, trace_id: int | None) -> list[Question]:
    """Each trace, and each named or agent loop, whose id starts so."""
    traces: list[Key | Account] = [trace_id] if trace_id else [int(text, 16)] if len(text) == 32 else []
    traces = traces or _search(Connection(client.url), text)
    _sync(client, traces, _UNUSABLE)
    loops = [
        loop.ref
        for key in traces
        if isinstance(key, int) and (tree := client.find(key))
        for loop in tree.loops.values()
    ]
    return [
        Question(loop.key, time_ns(), None if loop.kind == "trace" else loop)
        for loop in loops
        if loop.id.startswith(text)
    ]


def _search(connection: Connection, text: str) -> list[Key | Account]:
    """The traces that may have a loop with this id. A user who may not SCAN finds none."""
    try:
        with _failing_plainly(connection):
            logs = _run_on_each(connection, "trace:", HAS_TEXT, f'"{text}')
            names = (name for name, has_text in logs if has_text or name.startswith(f"trace:{text}"))
            return [int(name.removeprefix("trace:"), 16) for name in islice(names, _MAX_MATCHES)]
    except CommandError as error:
        if type(error.__cause__).__name__ == "NoPermissionError":
            return []
        raise


def _run_on_each(connection: Connection, start: str, script: str, *arguments: str) -> Iterator[tuple[str, Any]]:
    names = iter(dict.fromkeys(connection.scan(start)))  # SCAN can give a key twice
    while batch := list(islice(names, _KEYS_IN_A_CALL)):
        for name, reply in zip(batch, connection.run([Call(script, name, arguments) for name in batch]), strict=True):
            if not isinstance(reply, Exception):
                yield name, reply
            elif "WRONGTYPE" not in str(reply):
                raise reply


@contextmanager
def _failing_plainly(connection: Connection) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise CommandError(_UNUSABLE.format(connection.address, connection.describe(error))) from error
    finally:
        connection.disconnect()


def _grant_to_quotas(client: LogClient, loops: list[LoopRef], grant: Grant) -> list[Account]:
    """To those that have stopped these loops."""
    stopped = filter(None, (find_loop(client.find, loop) for loop in loops))
    accounts = used_up(client.quotas, {each for loop in stopped for each in loop.identity.accounts}, time_ns())
    for account in accounts:
        client.quotas.grant(account, time_ns(), grant.use)
    return accounts
