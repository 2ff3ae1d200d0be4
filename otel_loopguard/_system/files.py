"""Replaces a user's settings file."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path


def replace_file(path: Path, text: str, *, mode: int, check: Callable[[Path], object] = lambda draft: None) -> None:
    """No reader sees half a file, and nothing changes if `check` raises. `mode` is for a file that is new."""
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    # Settings can hold keys, so the draft is private until it has the old file's mode.
    draft.touch(0o600 if target.exists() else mode)
    try:
        draft.write_bytes(text.encode())
        check(draft)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
