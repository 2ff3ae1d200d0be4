"""Where the hook keeps its files, and its log."""

import os
import time
from contextlib import suppress
from pathlib import Path

_MAX_LOG_BYTES = 100_000


def state_file(name: str) -> Path:
    return _folder("XDG_STATE_HOME", ".local/state") / name


def user_policy() -> Path:
    return Path(os.environ.get("LOOPGUARD_POLICY") or _folder("XDG_CONFIG_HOME", ".config") / "policy.toml")


def journal_file() -> Path:
    return Path(os.environ.get("LOOPGUARD_JOURNAL") or state_file("journal.jsonl")).expanduser()


def make_state_folder() -> None:
    state_file("").mkdir(mode=0o700, parents=True, exist_ok=True)


def open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def log(message: str) -> None:
    """One line. It never raises. A full log starts again."""
    with suppress(OSError, RuntimeError):
        make_state_folder()
        with open(state_file("hook.log"), "ab", opener=open_private) as file:
            if file.tell() > _MAX_LOG_BYTES:
                file.truncate(0)
            line = " ".join(message.split())[:1000]
            file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}\n".encode(errors="replace"))


def logged_problems() -> dict[str, str]:
    """When each message was last logged, oldest first."""
    try:
        lines = state_file("hook.log").read_text("utf-8", "replace").splitlines()
    except OSError:
        return {}
    return dict(sorted({line[20:]: line[:19] for line in lines}.items(), key=lambda each: each[1]))


def _folder(variable: str, default: str) -> Path:
    given = Path(os.environ.get(variable, ""))
    return (given if given.is_absolute() else Path.home() / default) / "loopguard"
