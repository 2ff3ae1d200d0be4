"""This process's copy of one tree, and the facts in it that the server does not have yet."""

import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple

from ..._core.loops.claims import is_conversation
from ..._core.loops.encoding import TreeText, save_tree
from ..._core.loops.events import Decided, Event, Publish
from ..._core.loops.facts import Fact
from ..._core.loops.sharing import apply_shared, is_command, is_root
from ..._core.loops.tree import LoopTree
from ..._core.loops.unannounced import keep_unannounced, take_unannounced
from ..memory import OPEN_EXPIRY_FACTOR, Entry

NOT_STORED = b""
_UNKNOWN = b"unknown"
"""No stored tree has this version, so the next exchange replaces the copy."""
_EXPIRY_MARGIN_SECONDS = 1.0
_FOR_EVER = 10**10
"""In seconds. The server refuses a much longer life for a key."""

Announcements = list[tuple[Publish, Sequence[Event]]]


@dataclass(slots=True)
class _Batch:
    facts: Sequence[Fact]
    """None at all, for a batch that announces what commands from outside have done."""
    publish: Publish
    is_from_outside: bool = False
    events: Sequence[Event] = ()
    """Those still to be announced."""
    announced: list[Decided] | None = None
    """Set if its events were announced before they were certain."""


class Write(NamedTuple):
    """It is sent again unchanged until the server has answered, so that it counts once."""

    version: bytes
    value: bytes
    seconds_to_keep: int
    batches: int
    text: TreeText


class TreeCopy:
    """Its methods run one at a time, in the entry's `changes`. Their announcements are for when that is released."""

    def __init__(self, entry: Entry, expiry_seconds: float, *, is_replica: bool) -> None:
        is_inherited = entry.copy is not None
        self.entry, self.key, self.process = entry, entry.tree.key, os.getpid()
        # A forked child must not save the facts that its parent has yet to send.
        self.version = _UNKNOWN if is_inherited else NOT_STORED
        self.write: Write | None = None
        self._is_changed = False
        self.is_private = isinstance(self.key, int) and not (is_inherited or is_replica or entry.tree.is_loaded)
        """No other process is known to have worked in it, so its events are announced at once."""
        self.is_unshared = False
        """Its key holds something else, so it lives in this process alone."""
        self._kept_until = 0.0
        """By the monotonic clock. A key that is gone before then was lost, and did not expire."""
        self._waiting: list[_Batch] = []
        self._text = TreeText(entry.tree)
        """As it was before the waiting facts."""
        self._writer, self._writes = secrets.token_hex(6), 0
        self._expiry_seconds, self._is_replica, self._root_ns = expiry_seconds, is_replica, 0

    @property
    def has_unsent(self) -> bool:
        return (self._is_changed or self.write is not None) and not self.is_unshared

    def add(self, facts: Sequence[Fact], publish: Publish, *, may_wait: bool) -> Sequence[Event]:
        """Unless `may_wait`, the facts are lost if another process saves first."""
        entry, trace = self.entry, facts[0].loop.outermost
        is_from_outside = is_command(facts) and entry.publish is None and not self._is_replica
        if not is_from_outside:
            entry.publish = publish
            if entry.tree.unannounced:  # a process that works in a tree announces what an operator has done to it
                self._waiting.append(commands := _Batch((), publish))
                self._apply(entry.tree, commands)
        if is_root(trace) and not (self._is_replica or entry.tree.is_loaded):
            self._root_ns = self._root_ns or trace.started_ns
        self.is_private &= bool(self._root_ns) and trace.remote_parent is None
        entry.is_shared = not (self.is_private or self.is_unshared)
        self._waiting.append(batch := _Batch(facts, publish, is_from_outside))
        self._apply(entry.tree, batch)
        self._is_changed = True
        if not may_wait:
            self._waiting.pop()
        return batch.events

    def announce_now(self) -> Announcements:
        """Give up waiting for the events to be certain."""
        announcements: Announcements = []
        for batch in reversed(self._waiting):
            if batch.announced is not None and not batch.events:
                break
            announcements.append((batch.publish, batch.events))
            batch.announced = [*(batch.announced or ()), *(each for each in batch.events if type(each) is Decided)]
            batch.events = ()
        return announcements[::-1]

    def next_write(self) -> Write | None:
        if self.write is None and self.has_unsent:
            tree, self._writes = self.entry.tree, self._writes + 1
            is_open = tree.root.has_span or tree.unannounced or any(loop.is_open for loop in tree.loops.values())
            seconds = self._expiry_seconds * (OPEN_EXPIRY_FACTOR if is_open or is_conversation(self.key) else 1)
            version, seconds = f"{self._writer}{self._writes:012x}".encode(), max(1, round(min(seconds, _FOR_EVER)))
            self.write = Write(version, save_tree(tree), seconds, len(self._waiting), TreeText(tree))
            self._is_changed = False
        return self.write

    def take_reply(self, reply: list[Any], stored: LoopTree | None) -> Announcements | None:
        """None if the tree has expired, and nothing is left of the copy."""
        outcome, milliseconds_left, *rest = reply
        if outcome == b"missing":
            return [] if self._take_absence() else None
        saved: list[_Batch] = []
        if outcome == b"saved" and (write := self.write):
            saved, self._waiting = self._waiting[: write.batches], self._waiting[write.batches :]
            self.version, self.write, self._text = write.version, None, write.text
        elif stored is not None:
            self._take_stored(rest[0], stored)
            self._is_changed |= outcome == b"format 1"
        self.entry.is_shared = not (self.is_private or self.is_unshared)
        # Another process may end the loop at any moment, which shortens its key's life.
        seconds = min(milliseconds_left / 1000, _FOR_EVER if self.is_private else self._expiry_seconds)
        self._kept_until = monotonic() + seconds - _EXPIRY_MARGIN_SECONDS
        return [(batch.publish, batch.events) for batch in saved]

    def _take_stored(self, version: bytes, stored: LoopTree) -> None:
        """Another process has saved the tree. Of two runs that a seeded generator gave one trace id, the later wins."""
        if stored is self.entry.tree:  # the entry was made of it, so it has had any facts that came meanwhile
            self.version = version
        elif not self._root_ns or stored.root_ns in (None, self._root_ns):
            self._replace(version, stored)
        elif (stored.root_ns or 0) < self._root_ns:
            self._overwrite(version)
        else:
            self.is_unshared = True

    def _take_absence(self) -> bool:
        """The server no longer has the tree. Returns whether anything is left of the copy."""
        if monotonic() < self._kept_until:
            self._overwrite(NOT_STORED)
        elif facts := next((batch.facts for batch in self._waiting if batch.facts), None):
            self._replace(NOT_STORED, LoopTree.for_facts(self.key, facts))
        else:
            self.version, self.write, self._is_changed, self._waiting = _UNKNOWN, None, False, []
        return self._is_changed

    def _overwrite(self, version: bytes) -> None:
        self.version, self.write, self._is_changed = version, None, True

    def _replace(self, version: bytes, tree: LoopTree) -> None:
        self.version, self.write, self.is_private = version, None, False
        if not self._is_replica:  # its loops have no policy but the one that their names select
            tree.take_policies(loop.ref for loop in self.entry.tree.loops.values())
        self._text.add_to(tree)
        self._text = TreeText(tree)
        if tree.unannounced and self.entry.publish is not None:
            self._waiting.insert(0, _Batch((), self.entry.publish))
        announced = [event for batch in self._waiting for event in batch.announced or ()]
        for batch in self._waiting:
            self._apply(tree, batch)
            if batch.announced is not None:
                batch.events = [event for event in batch.events if _is_new_verdict(event, announced)]
        self.entry.tree, self._is_changed = tree, bool(self._waiting)

    @staticmethod
    def _apply(tree: LoopTree, batch: _Batch) -> None:
        batch.events = apply_shared(tree, batch.facts) if batch.facts else list(take_unannounced(tree))
        if batch.is_from_outside:
            keep_unannounced(tree, batch.events)
            batch.events = ()


def _is_new_verdict(event: Event, announced: list[Decided]) -> bool:
    return isinstance(event, Decided) and not any(
        each.loop.address == event.loop.address and each.verdict.says_the_same_as(event.verdict) for each in announced
    )
