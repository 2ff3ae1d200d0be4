"""Reads a policy file again when it changes, on a thread of its own."""

import threading
import weakref
from collections.abc import Callable
from pathlib import Path

from .._core.checks import PolicyError
from .._core.policy import Policy
from .._system.faults import Problems
from .._system.forks import tell_of_forks
from .policy_file import PolicySource, policy_path, resolve_policy

_POLL_SECONDS = 0.5


class PolicyWatcher:
    """Gives `use` each good policy. Its thread ends when it is closed or collected."""

    def __init__(self, use: Callable[[Policy], object], problems: Problems) -> None:
        self._use, self._problems = use, problems
        self._path: Path | None = None
        self._is_from_environment = False
        self._seen: bytes | None = None
        self._read: bytes | None = None
        self._closed = threading.Event()
        tell_of_forks(self)

    def follow(self, source: PolicySource, policy: Policy) -> None:
        """Use `policy`, which is what `source` holds now, and watch `source` if it is a file."""
        self.close()
        self._use(policy)
        # A pipe would be empty the second time.
        if (path := policy_path(source)) and not Path(path).is_fifo():
            self._path, self._is_from_environment = Path(path).absolute(), source is None
            self._seen = self._read = None  # it may have changed since `policy` was read
            self._start()

    def close(self) -> None:
        self._closed.set()

    def after_fork(self) -> None:
        if self._path and not self._closed.is_set():
            self._start()

    def _start(self) -> None:
        self._closed = threading.Event()
        arguments = weakref.ref(self), self._closed
        threading.Thread(target=_watch, args=arguments, name="loopguard-policy", daemon=True).start()

    def _check(self, closed: threading.Event) -> None:
        assert self._path is not None
        try:
            content = b"read " + self._path.read_bytes()
        except OSError as error:
            content = f"failed {error.errno}".encode()
        # An editor may be half-way through writing it, so it must read the same twice.
        is_settled, self._seen = content == self._seen, content
        if not is_settled or content == self._read:
            return
        self._read = content
        try:
            policy = resolve_policy(self._path, is_from_environment=self._is_from_environment, is_replacement=True)
        except PolicyError as error:
            self._problems.error("policy", f"{error}. The last good policy stays in force until the file is mended.")
            return
        if not closed.is_set():
            self._use(policy)


def _watch(reference: weakref.ref[PolicyWatcher], closed: threading.Event) -> None:
    while not closed.wait(_POLL_SECONDS) and (watcher := reference()):
        try:
            watcher._check(closed)
        except Exception as error:
            watcher._problems.fault("policy watcher", error)
        del watcher
