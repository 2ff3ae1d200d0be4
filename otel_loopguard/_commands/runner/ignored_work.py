"""The agent's work that no commit holds, because git ignores it."""

import contextlib
import filecmp
import os
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from .loop_file import LoopError
from .stamps import Stamps, stamps_of, unchanged, written_since

# Tools can make these again, so they are not work.
_CACHE_NAMES = frozenset(
    {"__pycache__", "node_modules", ".cache", ".coverage", ".DS_Store", ".gradle", ".hypothesis", ".nox", ".tox"}
)
_CACHE_SUFFIXES = (".pyc", ".egg-info", ".tsbuildinfo")
_CACHE_TAGS = ("CACHEDIR.TAG", "pyvenv.cfg")


class IgnoredWork:
    def __init__(self, root: Path, list_ignored: Callable[[], list[str]]) -> None:
        self._root, self._list_ignored = root, list_ignored
        self._created: set[Path] = set()
        self._edited: Stamps = {}

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        """Files that are written inside this block count as the agent's work."""
        before = stamps_of(self._ignored())
        try:
            yield
        finally:
            written = written_since(before, self._ignored())
            self._created |= written.keys() - before.keys()
            self._edited |= written

    def paths(self) -> set[Path]:
        """The files that the agent created, and those that it edited and no check has written since."""
        return (self._created | unchanged(self._edited)) & self._ignored()

    @contextlib.contextmanager
    def set_aside(self, paths: Collection[Path]) -> Iterator[None]:
        """Moves the files out of the worktree for the length of this block."""
        folder = Path(tempfile.mkdtemp(prefix=f"{self._root.name}-aside-", dir=self._root.parent))
        moved: dict[Path, Path] = {}
        try:
            try:
                for path in paths:
                    place = folder / path.relative_to(self._root)
                    place.parent.mkdir(parents=True, exist_ok=True)
                    moved[path] = path.rename(place)
                yield
            finally:
                for path, place in moved.items():
                    self._put_back(place, path)
        except OSError as error:
            raise LoopError(f"cannot move {error.filename} ({error.strerror}). Some work may be in {folder}") from None
        for each, _, _ in os.walk(folder, topdown=False):
            Path(each).rmdir()

    def _put_back(self, place: Path, path: Path) -> None:
        if path.is_file() and filecmp.cmp(place, path, shallow=False):  # a check has built it again
            self._created.discard(path)
            self._edited.pop(path, None)
        path.parent.mkdir(parents=True, exist_ok=True)
        place.replace(path)

    def _ignored(self) -> set[Path]:
        names = self._list_ignored()
        caches = tuple(f"{name.rpartition('/')[0]}/" for name in names if name.endswith(_CACHE_TAGS))
        return {self._root / name for name in names if not name.startswith(caches) and not _has_cache_name(name)}


def _has_cache_name(name: str) -> bool:
    return any(part in _CACHE_NAMES or part.endswith(_CACHE_SUFFIXES) for part in name.split("/"))
