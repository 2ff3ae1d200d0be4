"""What this process knows of one log, and what it has still to add. The syncer's lock guards it."""

from __future__ import annotations

import json
import weakref
from itertools import islice
from time import monotonic
from typing import Any

from ..._registry.records import Loop
from .entries import LINK, WHOLE, Entry, Key, decode, encode, to_json
from .fold import MAX_LOOPS_IN_A_TRACE
from .guard import SharedGuard
from .ledger import WINDOW, Ledger
from .store import Exchange

MAX_ENTRIES_IN_A_CALL = 192
# As in memory: an open loop may be waiting for a person.
_OPEN_EXPIRY_FACTOR = 24
_EXPIRY_MARGIN_SECONDS = 1.0  # the reply that says how long a key has left may itself be this old
_EXPIRED = (-1, WHOLE)


class Replica:
    __slots__ = (
        "_checkpoint_at",
        "_expires_at",
        "_hopeful",
        "_last_id",
        "_life",
        "_read_at",
        "claims",
        "confirmed",
        "cursor",
        "described",
        "expiry_seconds",
        "is_read",
        "is_unusable",
        "key",
        "loops",
        "pending",
        "used_at",
        "weight",
    )

    def __init__(self, key: Key, expiry_seconds: float) -> None:
        self.key, self.expiry_seconds = key, expiry_seconds
        self.confirmed = Ledger()
        self.pending: dict[str, Entry] = {}
        self.loops: weakref.WeakSet[Loop] = weakref.WeakSet()
        """The loops in this process's memory that follow the log."""
        self.claims: dict[str, tuple[str, weakref.ref[Loop]]] = {}
        """By shared loop: the entry with which this process has asked to be the one that announces a verdict."""
        self.described: dict[str, tuple[tuple[Any, ...], int]] = {}
        """By shared loop: what this process last wrote about its rules."""
        self.cursor = self._checkpoint_at = self.weight = 0
        self.is_read = self.is_unusable = False
        self.used_at = self._read_at = self._expires_at = monotonic()
        self._life, self._last_id = b"", ""
        self._hopeful: Ledger | None = None

    @property
    def size(self) -> int:
        ledger = self._hopeful or self.confirmed
        return len(ledger.window) + 2 * len(self.confirmed.fold.loops)

    @property
    def is_needed(self) -> bool:
        """Whether it holds something that the server could not give back."""
        return bool(self.pending) or (self._hopeful is not None and any(loop.is_open for loop in self.loops))

    @property
    def hopeful(self) -> Ledger:
        """The log as it would be with what is pending."""
        if self._hopeful is None:
            if not self.pending:
                return self.confirmed
            self._hopeful = self.confirmed.copy()
            known = {entry.id for entry in self.confirmed.window}
            for entry in self.pending.values():
                if entry.id not in known:
                    self._hopeful.add(entry)
        return self._hopeful

    @property
    def has_pending_iteration(self) -> bool:
        return any(entry.kind == "iteration" for entry in self.pending.values())

    @property
    def wants_checkpoint(self) -> bool:
        return self.cursor - self._checkpoint_at >= WINDOW

    def note_described(self, loop_id: str, facts: tuple[Any, ...], rank: int) -> None:
        if len(self.described) >= 4 * MAX_LOOPS_IN_A_TRACE:
            del self.described[next(iter(self.described))]
        self.described[loop_id] = facts, rank

    def add(self, entry: Entry, *, is_kept: bool) -> None:
        """An entry that is not kept counts in this process only, and only until the server answers again."""
        if entry.id in self.pending:
            return
        if not is_kept and self._hopeful is None:
            self._hopeful = self.hopeful.copy()
        if self._hopeful is not None:
            self._hopeful.add(entry)
        if is_kept:
            self.pending[entry.id] = entry
        elif entry.kind == "open" and not self.is_unusable:
            self.described.pop(entry.loop, None)  # or the loop would be judged by the default rules

    def loops_to_mirror(self, *state: object) -> list[Loop]:
        """Those that have not been brought into line with this state of the log."""
        loops = []
        for loop in self.loops:
            if isinstance(guard := loop.guard, SharedGuard):
                stamp = (*state, guard.via, guard.shared_through)
                if stamp != guard.mirrored or self.claims:
                    guard.mirrored = stamp
                    loops.append(loop)
        return loops

    def next_exchange(self) -> Exchange:
        sent = list(islice(self.pending.values(), MAX_ENTRIES_IN_A_CALL))
        ledger = self.confirmed
        return Exchange(
            self.key,
            self._life,
            self.cursor,
            self._last_id,
            self._expiry(sent) if sent or self.wants_checkpoint else 0,
            to_json({**ledger.dump(), "last_id": self._last_id}) if self.wants_checkpoint else "",
            [text for entry in sent for text in (entry.id, encode(entry))],
        )

    def receive(self, exchange: Exchange, reply: list[Any]) -> None:
        if reply:
            life, last, checkpoint_at, checkpoint, lines, milliseconds_left = reply
            self._expires_at = monotonic() + milliseconds_left / 1000
            if checkpoint:
                saved = json.loads(checkpoint)
                self.confirmed, self._last_id = Ledger.load(saved), saved["last_id"]
            for entry in map(decode, lines.splitlines()):
                self.confirmed.add(entry)
                self._last_id = entry.id
            self.confirmed.fold  # noqa: B018 - an entry that cannot be folded must fail here, not in a caller
            self._life, self.cursor, self._checkpoint_at = life, last, checkpoint_at
        elif exchange.checkpoint:
            self._checkpoint_at = exchange.cursor
        for sent_id in exchange.ids_and_entries[::2]:
            self.pending.pop(sent_id, None)
        self.is_read, self._read_at, self._hopeful = True, monotonic(), None

    def start_again(self, writer: str) -> None:
        """The server no longer has the log. Unless it simply expired, write back what is known."""
        # Another process may have ended the loop since the last read, which shortens the key's life.
        could_expire_at = min(self._expires_at, self._read_at + self.expiry_seconds) - _EXPIRY_MARGIN_SECONDS
        if monotonic() < could_expire_at or any(loop.is_open for loop in self.loops):
            restored = {entry.id: entry for entry in self.confirmed.entries_to_restore(writer)}
            self._hopeful = self.hopeful.copy()
            self.pending = {**restored, **self.pending}
        else:
            self._hopeful = None
            for loop in self.loops:
                if isinstance(loop.guard, SharedGuard):
                    loop.guard.bound_to = _EXPIRED
        self.described.clear()
        self.confirmed, self.is_read = Ledger(), False
        self.cursor = self._checkpoint_at = 0

    def after_fork(self) -> None:
        """Parent and child now each see a part of the loops that were open."""
        self.claims.clear()
        for loop in self.loops:
            if isinstance(loop.guard, SharedGuard):
                loop.guard.follows_log = True

    def give_up(self) -> None:
        """The key holds something else, so the loop lives in this process alone."""
        self.confirmed, self.cursor = Ledger(), 0
        self._hopeful = self.hopeful.copy() if self.pending else Ledger()
        self.is_unusable = self.is_read = True
        self.pending.clear()

    def _expiry(self, sent: list[Entry]) -> int:
        """Long while a loop is open, and for a stop whose loop has yet to see it."""
        fold = self.confirmed.fold
        whole = fold.loops.get(WHOLE)
        waiting = {loop.id for loop in fold.loops.values() if loop.is_open}
        is_braked = whole is not None and whole.is_braked and fold.last_ended is None
        for entry in sent:
            if entry.kind == "end":
                waiting.discard(entry.loop)
                is_braked = False
            elif entry.kind == "brake":
                is_braked = True
            elif _opens_a_loop(entry):
                waiting.add(entry.loop)
        is_open = is_braked or any(not loop_id.startswith(LINK) for loop_id in waiting)
        return max(1, round(self.expiry_seconds * (_OPEN_EXPIRY_FACTOR if is_open else 1)))


def _opens_a_loop(entry: Entry) -> bool:
    if entry.kind == "open":
        return bool(entry.data[0] != "trace")
    return entry.kind in ("iteration", "usage", "restore") and entry.loop == WHOLE
