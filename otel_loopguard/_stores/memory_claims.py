"""Claims on calls, in this process's memory."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from functools import partial
from queue import Empty, SimpleQueue

from .._locks import Serialiser
from .._loops.claims import ClaimEvent, ClaimKey, Claims
from .._loops.reference import Key

MAX_CLAIMS = 100_000
_MAX_WAIT_SECONDS = 5


class MemoryClaims:
    """A `ClaimLedger`. It keeps the calls that were last made."""

    def __init__(self) -> None:
        self._claims: OrderedDict[ClaimKey, Claims] = OrderedDict()
        self._by_tree: defaultdict[Key, set[ClaimKey]] = defaultdict(set)
        self._changes = Serialiser()

    def claim(self, key: ClaimKey, limit: int) -> bool:
        answer: SimpleQueue[bool] = SimpleQueue()
        self._changes.run(partial(self._claim, key, limit), answer.put)
        try:
            return answer.get(timeout=_MAX_WAIT_SECONDS)
        except Empty:  # a signal handler has interrupted this thread's own claim
            return False

    def note(self, key: ClaimKey, event: ClaimEvent) -> None:
        self._changes.run(lambda: self._keep(key, self._claims.get(key, Claims()).after(event)))

    def forget(self, tree: Key) -> None:
        if tree in self._by_tree:
            self._changes.run(partial(self._forget, tree))

    def _forget(self, tree: Key) -> None:
        for key in self._by_tree.pop(tree, ()):
            del self._claims[key]

    def _claim(self, key: ClaimKey, limit: int) -> bool:
        claims = self._claims.get(key, Claims())
        is_free = claims.in_use < limit
        self._keep(key, claims._replace(claimed=claims.claimed + is_free))
        return is_free

    def _keep(self, key: ClaimKey, claims: Claims) -> None:
        self._claims[key] = claims
        self._claims.move_to_end(key)
        self._by_tree[key.address[0]].add(key)
        if len(self._claims) > MAX_CLAIMS:
            oldest, _ = self._claims.popitem(last=False)
            tree = oldest.address[0]
            self._by_tree[tree].remove(oldest)
            if not self._by_tree[tree]:
                del self._by_tree[tree]
