"""What this process has read of each log, and what it has still to add. The syncer's lock guards it."""

from __future__ import annotations

import json
from collections import OrderedDict
from collections.abc import Callable
from itertools import islice
from time import monotonic, time_ns
from typing import Any

from ..._engine.state import LoopState
from ..._loops.reference import Key
from ..memory import OPEN_EXPIRY_FACTOR
from .connection import Call
from .entries import LINK, ROOT, Entry, Opening, log_name, to_json
from .log import WINDOW, LoopLog
from .scripts import APPEND_AND_READ

MAX_ENTRIES_IN_A_CALL = 192
MAX_CACHED_ENTRIES = 100_000
_WEIGHT_OF_A_LOG = 8
_EVICTION_SCAN = 32
_EXPIRY_MARGIN_SECONDS = 1.0  # the reply that says how long a key has left may itself be this old


class CachedLog:
    def __init__(self, key: Key, expiry_seconds: float) -> None:
        self.key, self.expiry_seconds = key, expiry_seconds
        self.confirmed = LoopLog(key)
        self.pending: dict[str, Entry] = {}
        self.described: dict[tuple[Any, ...], None] = {}
        """The openings that this process has written, so that it does not repeat them."""
        self.counts_last_asked_for: LoopState | None = None
        """Where a local loop starts from. A span hook may read it."""
        self.cursor = self.weight = self.expired_ns = 0
        self.is_read = self.is_unusable = self.has_unsent_counts = False
        self.used_at = self._read_at = self._expires_at = monotonic()
        self._created_at, self._last_id, self._checkpoint_at = b"", "", 0
        self._with_pending: LoopLog | None = None
        self._sent: list[Entry] = []

    @property
    def with_pending(self) -> LoopLog:
        """The log as it will be when the server has what is pending."""
        if self._with_pending is None:
            if not self.pending:
                return self.confirmed
            self._with_pending = self.confirmed.copy()
            known = {entry.id for entry in self.confirmed.window}
            for entry in self.pending.values():
                if entry.id not in known:
                    self._with_pending.add(entry)
        return self._with_pending

    @property
    def needs_another_round(self) -> bool:
        """After it was lost, and to learn who is to announce a verdict."""
        return not self.is_read or any(entry.kind in ("verdict", "quota") for entry in self.pending.values())

    def add(self, entry: Entry, *, is_sent: bool) -> None:
        """An entry that is not to be sent counts in this process only, and only until the server answers again."""
        if entry.id in self.pending:
            return
        if not is_sent:
            self._with_pending, self.has_unsent_counts = self._with_pending or self.with_pending.copy(), True
        if self._with_pending is not None:
            self._with_pending.add(entry)
        if is_sent:
            self.pending[entry.id] = entry
        elif entry.kind == "open" and not self.is_unusable:
            self.described.clear()  # or the loop would be judged by the default settings

    def next_call(self) -> Call:
        sent = self._sent = list(islice(self.pending.values(), MAX_ENTRIES_IN_A_CALL))
        is_long = self.cursor - self._checkpoint_at >= WINDOW
        checkpoint = to_json({**self.confirmed.to_checkpoint(), "last_id": self._last_id}) if is_long else ""
        seconds = self._seconds_to_keep(sent) if sent or checkpoint else 0
        entries = [text for entry in sent for text in (entry.id, entry.encode())]
        position = self._created_at, self.cursor, self._last_id
        return Call(APPEND_AND_READ, log_name(self.key), (*position, seconds, checkpoint, *entries))

    def receive(self, reply: list[Any]) -> None:
        is_as_foreseen = not self.has_unsent_counts
        if reply:
            created_at, last, checkpoint_at, checkpoint, lines, milliseconds_left = reply
            if checkpoint:
                saved = json.loads(checkpoint)
                self.confirmed, self._last_id = LoopLog.from_checkpoint(self.key, saved), saved["last_id"]
            entries = [Entry.from_row(json.loads(line)) for line in lines.splitlines()]
            for entry in entries:
                self.confirmed.add(entry)
                self._last_id = entry.id
            self.confirmed.logged  # noqa: B018 - an entry that cannot be counted must fail here, not in a caller
            is_as_foreseen &= not checkpoint and _authors(entries) == _authors(self._sent)
            self._created_at, self.cursor, self._checkpoint_at = created_at, last, checkpoint_at
            self._expires_at = monotonic() + milliseconds_left / 1000
        elif self.cursor - self._checkpoint_at >= WINDOW:
            self._checkpoint_at = self.cursor
        for entry in self._sent:
            self.pending.pop(entry.id, None)
        if not (self.pending and is_as_foreseen):
            self._with_pending = None
        self.is_read, self.has_unsent_counts, self._read_at, self._sent = True, False, monotonic(), []

    def start_again(self, writer: str, *, has_open_loop: bool) -> None:
        """The server no longer has the log. Unless it simply expired, write back what is known."""
        # Another process may have ended the loop since the last read, which shortens the key's life.
        could_expire_at = min(self._expires_at, self._read_at + self.expiry_seconds) - _EXPIRY_MARGIN_SECONDS
        if has_open_loop or monotonic() < could_expire_at:
            restored = {entry.id: entry for entry in self.confirmed.entries_to_restore(writer)}
            self.pending = {**restored, **self.pending}
        else:
            self.expired_ns = time_ns()
        self.described.clear()
        self.forget_what_was_read()

    def forget_what_was_read(self) -> None:
        self.confirmed, self._with_pending, self.is_read = LoopLog(self.key), None, False
        self.cursor = self._checkpoint_at = 0

    def give_up(self) -> None:
        """The key holds something else, so the loop lives in this process alone."""
        self.forget_what_was_read()
        self._with_pending = self.with_pending
        self.is_unusable = self.is_read = self.has_unsent_counts = True
        self.pending.clear()

    def _seconds_to_keep(self, sent: list[Entry]) -> int:
        """Long while a loop is open, and for a stop whose loop has yet to see it."""
        logged = self.confirmed.logged
        waiting = {loop.id for loop in logged.loops.values() if logged.is_open(loop)}
        for entry in sent:
            if entry.kind == "end":
                waiting.discard(entry.loop)
            elif _opens_a_loop(entry):
                waiting.add(entry.loop)
        is_open = any(not loop_id.startswith(LINK) for loop_id in waiting)
        return max(1, round(self.expiry_seconds * (OPEN_EXPIRY_FACTOR if is_open else 1)))


class LogCache(OrderedDict[Key, CachedLog]):
    """Least recently used first. A log that is dropped here is read again when it is next needed."""

    def __init__(self, has_open_loop: Callable[[Key], bool]) -> None:
        super().__init__()
        self._has_open_loop, self._weight = has_open_loop, 0

    def use(self, key: Key, expiry_seconds: float) -> CachedLog:
        if key not in self:
            self._make_room()
            self[key] = CachedLog(key, expiry_seconds)
            self.weigh(self[key])
        self.move_to_end(key)
        log = self[key]
        log.used_at, log.expiry_seconds = monotonic(), expiry_seconds
        return log

    def weigh(self, log: CachedLog) -> None:
        if self.get(log.key) is log:
            counted = log.with_pending if log.has_unsent_counts else log.confirmed
            weight = _WEIGHT_OF_A_LOG + len(counted.window) + 2 * len(log.confirmed.logged.loops)
            self._weight, log.weight = self._weight + weight - log.weight, weight

    def _make_room(self) -> None:
        for _ in range(min(_EVICTION_SCAN, len(self))):
            oldest = next(iter(self.values()))
            is_open = self._has_open_loop(oldest.key)
            is_stale = monotonic() - oldest.used_at > oldest.expiry_seconds and not is_open
            if self._weight <= MAX_CACHED_ENTRIES and not is_stale:
                return
            if oldest.pending or (oldest.has_unsent_counts and is_open):  # which the server could not give back
                self.move_to_end(oldest.key)
            else:
                self._weight -= self.pop(oldest.key).weight


def _authors(entries: list[Entry]) -> list[tuple[str, str]]:
    return [(entry.id, entry.writer) for entry in entries]


def _opens_a_loop(entry: Entry) -> bool:
    if entry.kind == "open":
        return Opening(*entry.data).kind != "trace"
    return entry.kind in ("iteration", "usage", "restore", "brake") and entry.loop == ROOT and not entry.is_passed_on
