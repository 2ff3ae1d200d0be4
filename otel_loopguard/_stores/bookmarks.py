"""What lets a request find its loop again, from the ids of the calls in it."""

from collections.abc import Iterable

from msgspec import Struct

from .._system.latest import Latest

_REMEMBERED = 30_000


class Note(Struct, array_like=True, frozen=True):
    """Our words at the end of a message. The client does not store them, so each later request gets them again."""

    position: int
    call_id: str | None
    """That of the result which it follows. None if it follows a user's message."""
    text: str


class AwaitedCall(Struct, array_like=True, frozen=True):
    """A call whose result may come without it, because the provider keeps the conversation."""

    id: str | None
    name: str
    arguments: str | None
    """Only a hash of them, if they are long or leave the process."""
    call_key: int | None


class Bookmark(Struct, omit_defaults=True, frozen=True):
    """A conversation at one of its steps."""

    loop_id: str | None = None
    step: int = 0
    """The key under which the loop has counted the step."""
    step_before: int = 0
    position: int = 0
    time_ns: int = 0
    notes: tuple[Note, ...] = ()
    advised: str | None = None
    """The reason of the warning or the stop that the model has been told of."""
    is_rebuilt: bool = False
    """The notes were worked out again from the history, so they may differ from those that the model had."""
    prompt: str | None = None
    """A checksum of what the user wrote after the results. None until they have all come."""
    has_answered: bool = False
    """The model has made its last call after a stop."""
    calls: tuple[AwaitedCall, ...] = ()


class Bookmarks:
    """The latest ones, in memory. It takes no lock: each change is one operation on a dict."""

    is_shared = False

    def __init__(self) -> None:
        self._by_key: Latest[int, Bookmark] = Latest(_REMEMBERED)
        self.get = self._by_key.get

    def put(self, key: int, bookmark: Bookmark) -> None:
        self._by_key[key] = bookmark

    def fetch(self, keys: Iterable[int]) -> None:
        """Read these afresh, if other processes write them too."""
