"""Keeps two runs of one loop from overlapping. The locks are outside the tree, which an agent may tidy up."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from ..._journal.appending import is_current
from .loop_file import LoopError, LoopFile

# Not TMPDIR, on which cron, a shell and another user would disagree.
_SHARED_FOLDER = Path("/tmp")


def require_posix() -> None:
    if os.name != "posix":
        raise LoopError("this needs process groups and cron, which Windows lacks. Run it under WSL")


@contextlib.contextmanager
def only_run(loop: LoopFile) -> Iterator[list[int]]:
    """Yields the locks' descriptors. The system drops a lock with its holders, so a file left behind blocks nothing."""
    descriptors, problems = [], []
    with contextlib.ExitStack() as held:
        for path in _lock_paths(loop.path.resolve()):
            try:
                descriptors.append(descriptor := _acquire(path))
            except BlockingIOError:
                raise LoopError(f"{loop.name} is already running. Wait for that run to end") from None
            except OSError as error:
                problems.append(f"cannot lock {path} ({error.strerror})")
            else:
                held.callback(_release, path, descriptor)
        if not descriptors:
            raise LoopError(f"{problems[0]}. Its folder must be writable")
        yield descriptors


@contextlib.contextmanager
def only_crontab_editor() -> Iterator[None]:
    """Waits its turn, since of two edits at once one would be lost."""
    require_posix()
    path = _SHARED_FOLDER / f"loopguard-crontab-{os.getuid()}.lock"
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # `crontab -e` takes no lock either
            held.callback(_release, path, _acquire(path, wait=True))
        yield


def _lock_paths(file: Path) -> Iterator[Path]:
    yield _SHARED_FOLDER / _lock_name(file)
    # Containers may share a repository, and have a /tmp each.
    if top := next((folder for folder in file.parents if (folder / ".git").is_dir()), None):
        yield top / ".git" / _lock_name(file.relative_to(top))


def _lock_name(file: Path) -> str:
    return f"loopguard-{hashlib.sha256(os.fsencode(file)).hexdigest()[:24]}.lock"


def _acquire(path: Path, *, wait: bool = False) -> int:
    import fcntl  # Windows lacks it, and --help imports this module

    while True:
        with contextlib.ExitStack() as on_failure:
            descriptor = _open(path)
            on_failure.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            if is_current(descriptor, path):  # the last holder may have removed this file in between
                on_failure.pop_all()
                return descriptor


def _open(path: Path) -> int:
    careful = os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        return os.open(path, os.O_RDWR | os.O_CREAT | careful, 0o666)
    except PermissionError:
        if not path.exists():
            raise
        return os.open(path, os.O_RDONLY | careful)  # another user's, which can still be locked


def _release(path: Path, descriptor: int) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
    os.close(descriptor)
