"""Bookmarks in Redis, so that any worker can take a conversation's next request."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable
from contextlib import suppress
from typing import NamedTuple

from msgspec import DecodeError, msgpack

from ..bookmarks import Bookmark, Bookmarks
from .connection import Call
from .syncer import Exchange, Syncer

_READ = "return redis.call('HGET', KEYS[1], 'bookmark')"
_WRITE = "redis.call('HSET', KEYS[1], 'bookmark', ARGV[1]) return redis.call('EXPIRE', KEYS[1], 86400)"
_MAX_UNSENT = 10_000


class _Wanted(NamedTuple):
    key: int


class RedisBookmarks(Bookmarks):
    """A `Work` of the syncer. In an outage, those in memory serve."""

    is_shared = True

    def __init__(self, syncer: Syncer) -> None:
        super().__init__()
        self._syncer = syncer
        self._unsent: dict[int, Bookmark] = {}
        syncer.works = (*syncer.works, self)

    def put(self, key: int, bookmark: Bookmark) -> None:
        super().put(key, bookmark)
        if len(self._unsent) < _MAX_UNSENT and not self._syncer.is_closed:
            self._unsent[key] = bookmark
            self._syncer.wake()

    def fetch(self, keys: Iterable[int]) -> None:
        self._syncer.sync([_Wanted(key) for key in keys])

    def unsent(self) -> Collection[Hashable]:
        return [_Wanted(key) for key in list(self._unsent)]

    def exchange(self, asked: Collection[Hashable]) -> Exchange:
        written = self._unsent.copy()
        read = [each.key for each in asked if isinstance(each, _Wanted) and each.key not in written]
        calls = [Call(_READ, f"step:{key:x}", formats=(2,)) for key in read]
        calls += [Call(_WRITE, f"step:{key:x}", (msgpack.encode(each),), (2,)) for key, each in written.items()]
        replies = (yield calls) if calls else []
        for key, bookmark in written.items():
            if self._unsent.get(key) is bookmark:
                del self._unsent[key]
        for key, reply in zip(read, replies, strict=False):
            if isinstance(reply, bytes) and key not in self._unsent:
                with suppress(DecodeError):
                    super().put(key, msgpack.decode(reply, type=Bookmark))

    def go_on_alone(self) -> None:
        """What is unsent waits for the server."""

    def after_fork(self) -> None:
        self._unsent = {}
