"""Tells which files a command wrote."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

Stamps = dict[Path, tuple[int, int, int]]


def stamps_of(paths: Iterable[Path]) -> Stamps:
    """The time, size and inode of each path that exists."""
    stamps = {}
    for path in paths:
        with contextlib.suppress(OSError):
            status = path.stat() if path.exists() else path.lstat()
            stamps[path] = status.st_mtime_ns, status.st_size, status.st_ino
    return stamps


def written_since(before: Stamps, paths: Iterable[Path]) -> Stamps:
    return {path: stamp for path, stamp in stamps_of(paths).items() if stamp != before.get(path)}


def unchanged(stamps: Stamps) -> set[Path]:
    return {path for path, stamp in stamps_of(stamps).items() if stamp == stamps[path]}
