"""What an operator does through Redis, from a process that has no loops. Each call makes a connection of its own."""

import json
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from time import time_ns
from typing import Any, NamedTuple

from .._core.budget import Grant
from .._core.decision import Decision
from .._core.loops.answers import Question
from .._core.loops.identity import Account
from .._core.loops.reference import Key
from .._core.policy import Policy
from .._core.quota import Balance
from .._stores.memory import MemoryStore
from .._stores.redis.connection import Call, Connection
from .._stores.redis.quotas import decode_account, decode_balance, is_present_window
from .._stores.redis.scripts import HAS_TEXT, READ_QUOTA
from .._stores.redis.store import RedisStore
from .core import CommandError, GuardCore, Verb

_WAIT_SECONDS = 5.0
_PRINTED_ID = re.compile(r"[0-9a-f]{8,32}")
_KEYS_IN_A_CALL = 200
_MAX_MATCHES = 8
_UNUSABLE = "Redis at {} cannot be used ({}), so nothing was changed."
_UNCONFIRMED = "Redis at {} did not confirm it ({}). See whether it took effect, and if not, try again."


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
    with _store(url) as store:
        guard = GuardCore(Policy(), store, lambda events: None, store.quotas)
        question = _question(store, url, trace_id, loop_id)
        tree, own = store.get(question.key), question.loop
        was_running = tree is not None and (own.address in tree.listed if own else bool(tree.listed))
        guard.command(verb, question, grant)
        _catch_up(store, [], _UNCONFIRMED)
        subject = own.id if own else question.key
        name = f"trace {subject:032x}" if isinstance(subject, int) else f"loop {subject}"
        return Outcome(name, _is_known(store, question.key), was_running, guard.known_decision(question))


def read_quotas(url: str) -> list[tuple[Account, Balance]]:
    """Each key's balance in its present window. Raises as `send_command` does."""
    now_ns, balances = time_ns(), []
    for name, reply in _run_on_each(url, Call(READ_QUOTA, "quota:")):
        account = decode_account(json.loads(reply[0])) if reply[0] else None
        if account is not None and is_present_window(name, account, now_ns):
            balances.append((account, decode_balance(reply[1])))
    return balances


def grant_to_quota(url: str, label: str, key: str, grant: Grant) -> tuple[Account, Balance]:
    """Raise one key's limits until its window ends. Raises as `send_command` does."""
    accounts = (account for account, _ in read_quotas(url) if (account.quota.label, account.key) == (label, key))
    if (account := next(accounts, None)) is None:
        raise CommandError(f"{key!r} has used nothing of a quota named {label!r}. `loopguard quotas` lists them.")
    with _store(url) as store:
        store.quotas.grant(account, time_ns(), grant.use)
        _catch_up(store, [account], _UNCONFIRMED)
        return account, store.quotas.balance(account, time_ns())


@contextmanager
def _store(url: str) -> Iterator[RedisStore]:
    # Failures are raised as `CommandError`, so none is logged. Closing only the syncer skips the last retry.
    store = RedisStore(MemoryStore(), Connection(url, _WAIT_SECONDS), lambda component, message: None, Policy)
    with closing(store.syncer):
        yield store


def _catch_up(store: RedisStore, keys: list[Key | Account], otherwise: str) -> None:
    if not store.catch_up(keys):
        raise CommandError(otherwise.format(store.syncer.connection.address, store.syncer.failure))


def _is_known(store: RedisStore, key: Key) -> bool:
    tree = store.get(key)
    return tree is not None and tree.is_observed


def _question(store: RedisStore, url: str, trace_id: int | None, loop_id: str | None) -> Question:
    key = (trace_id or 0) if loop_id is None else loop_id
    _catch_up(store, [key], _UNUSABLE)
    as_given = Question(key, time_ns(), named="trace" if loop_id is None else "loop")
    # As a number, the 16 digits of a loop's id have lost any zeros in front.
    text = key.lower() if isinstance(key, str) else f"{key:08x}" if key < 1 << 32 else f"{key:016x}"
    if _is_known(store, key) or not _PRINTED_ID.fullmatch(text) or (isinstance(key, int) and len(text) > 16):
        return as_given
    traces = [trace_id] if trace_id and loop_id else [int(text, 16)] if len(text) == 32 else search_traces(url, text)
    _catch_up(store, [*traces], _UNUSABLE)
    trees = filter(None, map(store.get, traces))
    found = [loop.ref for tree in trees for loop in tree.loops.values() if loop.ref.id.startswith(text)]
    if len(found) > 1:
        raise CommandError(f"{text} fits several loops. Give a loop's whole id, or its trace id.")
    if not found:
        return as_given
    if found[0].kind == "trace":
        return Question(found[0].key, time_ns(), named="trace")
    return Question(found[0].key, time_ns(), found[0], named="loop")


def search_traces(url: str, text: str) -> list[int]:
    """The traces that may have a loop with this id. A user who may not SCAN finds none."""
    try:
        trees = _run_on_each(url, Call(HAS_TEXT, "trace:", (text,), formats=(2, 1)))
        names = (name for name, has_text in trees if has_text or name.startswith(f"trace:{text}"))
        return [int(name.removeprefix("trace:"), 16) for name in islice(names, _MAX_MATCHES)]
    except CommandError as error:
        if type(error.__cause__).__name__ == "NoPermissionError":
            return []
        raise


def _run_on_each(url: str, call: Call) -> Iterator[tuple[str, Any]]:
    """Each name that starts with the call's, and the reply for it."""
    connection = Connection(url, _WAIT_SECONDS)
    try:
        names = iter(connection.scan(call.name))
        while batch := list(islice(names, _KEYS_IN_A_CALL)):
            replies = zip(batch, connection.run([call._replace(name=name) for name in batch]), strict=True)
            yield from ((name, reply) for name, reply in replies if not isinstance(reply, Exception))
    except Exception as error:
        raise CommandError(_UNUSABLE.format(connection.address, connection.describe(error))) from error
    finally:
        connection.disconnect()
