"""Trees and quotas in an SQLite file, for processes that live for one call."""

import os
import sqlite3
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

from msgspec import DecodeError, msgpack

from .._core.loops.encoding import load_tree, save_tree
from .._core.loops.events import Publish
from .._core.loops.facts import Fact
from .._core.loops.identity import Account
from .._core.loops.reference import Key, LoopRef
from .._core.loops.tree import LoopTree
from .._core.policy import Policy
from .._core.quota import Balance, Use, Window

MAX_ROWS = 1000
_WAIT_SECONDS = 5


class Table:
    """Bytes by key. It keeps the rows that were written last."""

    def __init__(self, database: sqlite3.Connection, name: str) -> None:
        self._run, self._name = database.execute, name
        self._run(f"CREATE TABLE IF NOT EXISTS {name} (key TEXT UNIQUE, value BLOB)")

    def get(self, key: str) -> bytes | None:
        row = self._run(f"SELECT value FROM {self._name} WHERE key = ?", (key,)).fetchone()
        return row[0] if row else None

    def put(self, key: str, value: bytes) -> None:
        is_new = not self.remove(key)
        self._run(f"INSERT INTO {self._name} VALUES (?, ?)", (key, value))
        if is_new:
            newest = f"SELECT rowid FROM {self._name} ORDER BY rowid DESC LIMIT {MAX_ROWS}"
            self._run(f"DELETE FROM {self._name} WHERE rowid NOT IN ({newest})")

    def remove(self, key: str) -> bool:
        return self._run(f"DELETE FROM {self._name} WHERE key = ?", (key,)).rowcount > 0


class SqliteStore:
    """A `Store` for the length of one transaction, in which no other process can change the file."""

    is_shared = False

    def __init__(self, database: sqlite3.Connection, policy: Policy) -> None:
        self._policy, self._saved = policy, Table(database, "trees")
        self._trees: dict[Key, LoopTree] = {}
        self.quotas = SqliteQuotas(Table(database, "quotas"))
        self.notes = Table(database, "notes")
        """What a source must remember from one call to the next."""

    def get(self, key: Key) -> LoopTree | None:
        if key not in self._trees and (data := self._saved.get(repr(key))):
            with suppress(DecodeError):  # a later release wrote it
                self._trees[key] = load_tree(data, self._policy)
        return self._trees.get(key)

    def update(self, key: Key, facts: Sequence[Fact], publish: Publish, applied: Publish | None = None) -> None:
        tree = self._trees[key] = self.get(key) or LoopTree.for_facts(key, facts)
        events = tree.apply(facts)
        self._saved.put(repr(key), save_tree(tree))
        if applied is not None:
            applied(events)
        publish(events)

    def catch_up(self, keys: Collection[Key | Account]) -> bool:
        return True

    def find_inner(self, loop_id: str) -> LoopRef | None:
        return next((tree.loops[loop_id].ref for tree in self._trees.values() if loop_id in tree.loops), None)

    def publisher_of(self, key: Key) -> Publish | None:
        return None

    def forget(self, key: Key) -> None:
        self._trees.pop(key, None)
        self._saved.remove(repr(key))


class SqliteQuotas:
    """A `QuotaLedger`. It keeps each key's two latest windows, since a transcript may show usage days later."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def balance(self, account: Account, now_ns: int) -> Balance:
        saved = self._read(account)
        return saved.get(_window(account, saved, now_ns), Balance())

    def charge(self, account: Account, time_ns: int, use: Use, then: Callable[[Balance], None]) -> None:
        then(self._add(account, time_ns, Balance(used=use)))

    def grant(self, account: Account, now_ns: int, extra: Use) -> None:
        self._add(account, now_ns, Balance(granted=extra))

    def balances(self, now_ns: int) -> Iterator[tuple[Account, Balance]]:
        """The file does not hold the quotas' limits, so their standing is read from the journal."""
        return iter(())

    def _add(self, account: Account, time_ns: int, added: Balance) -> Balance:
        saved = self._read(account)
        window = _window(account, saved, time_ns)
        saved[window] = saved.get(window, Balance()).plus(added)
        latest = sorted(saved.items(), key=lambda pair: pair[0].start)[-2:]
        self._table.put(repr(account.balance_key), msgpack.encode(latest))
        return saved[window]

    def _read(self, account: Account) -> dict[Window, Balance]:
        data = self._table.get(repr(account.balance_key))
        return dict(msgpack.decode(data, type=list[tuple[Window, Balance]])) if data else {}


def _window(account: Account, saved: Collection[Window], time_ns: int) -> Window:
    """A window runs to its end, though the time zone changes meanwhile."""
    return next((each for each in saved if each.covers(time_ns)), None) or account.quota._window(time_ns)


@contextmanager
def open_store(path: os.PathLike[str], policy: Policy) -> Iterator[SqliteStore]:
    """Other processes wait until the block ends. If it raises, nothing is saved. A damaged file is emptied."""
    os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    try:
        with closing(sqlite3.connect(path, timeout=_WAIT_SECONDS, isolation_level=None)) as database:
            database.execute("PRAGMA synchronous = OFF")  # an agent must not wait for the disk at each call
            database.execute("BEGIN IMMEDIATE")
            yield SqliteStore(database, policy)
            database.execute("COMMIT")
    except sqlite3.DatabaseError as error:
        if type(error) is sqlite3.DatabaseError:  # its subclasses are for a full disk, a lock and the like
            os.truncate(path, 0)
        raise
