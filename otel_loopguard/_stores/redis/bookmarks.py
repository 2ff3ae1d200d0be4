"""Bookmarks in Redis, so that any worker can take a conversation's next request."""

from collections.abc import Collection, Hashable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from msgspec import DecodeError, msgpack

from ..bookmarks import Bookmark, Bookmarks
from .connection import Call
from .scripts import READ_BOOKMARK, WRITE_BOOKMARK
from .syncer import Exchange, Syncer, Work

_MAX_UNSENT = 10_000


class _Step(NamedTuple):
    key: int


class RedisBookmarks(Bookmarks, Work):
    """In an outage, those in memory serve."""

    is_shared = True

    def __init__(self, syncer: Syncer) -> None:
        super().__init__()
        self._syncer = syncer
        self.unsent: dict[_Step, Bookmark] = {}
        syncer.works.append(self)

    def put(self, key: int, bookmark: Bookmark) -> None:
        super().put(key, bookmark)
        if len(self.unsent) < _MAX_UNSENT:
            self.unsent[_Step(key)] = bookmark
            self._syncer.wake()

    def fetch(self, keys: Iterable[int]) -> None:
        self._syncer.sync([_Step(key) for key in keys])

    def exchanges(self, asked: Collection[Hashable]) -> Iterator[Exchange]:
        yield from (self._write(step, bookmark) for step, bookmark in self.unsent.copy().items())
        yield from (self._read(step) for step in asked if isinstance(step, _Step) and step not in self.unsent)

    def _write(self, step: _Step, bookmark: Bookmark) -> Exchange:
        yield Call(WRITE_BOOKMARK, f"step:{step.key:x}", (msgpack.encode(bookmark),), formats=(2,))
        if self.unsent.get(step) is bookmark:
            del self.unsent[step]

    def _read(self, step: _Step) -> Exchange:
        reply = yield Call(READ_BOOKMARK, f"step:{step.key:x}", formats=(2,))
        if isinstance(reply, bytes) and step not in self.unsent:
            with suppress(DecodeError):
                super().put(step.key, msgpack.decode(reply, type=Bookmark))
