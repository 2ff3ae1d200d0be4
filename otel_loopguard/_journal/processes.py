"""Names the process that writes a record, so that a reader can tell whether it still lives."""

import contextlib
import functools
import hashlib
import os
import platform
import sys
from pathlib import Path

HEARTBEAT_SECONDS = 60.0


def this_process() -> str:
    return _name_of(os.getpid())


@functools.cache
def _name_of(pid: int) -> str:
    """Machine, process id and start time. The last tells it from a later process with the same id."""
    return f"{_machine()}-{pid}-{_started(pid) or 0}"


def is_alive(process: str) -> bool | None:
    """None for a process that cannot be looked up, such as one on another machine or in another container."""
    machine, _, rest = process.partition("-")
    pid, _, started = rest.partition("-")
    # On Windows, os.kill(pid, 0) sends Ctrl+C.
    if machine != _machine() or sys.platform == "win32" or not (pid.isdecimal() and 0 < int(pid) < 2**31):
        return None
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return _started(int(pid)) in (None, started)


@functools.cache
def _machine() -> str:
    """Equal for processes that see the same process ids."""
    identity = platform.node()
    with contextlib.suppress(OSError):
        identity += Path("/proc/sys/kernel/random/boot_id").read_text() + str(Path("/proc/self/ns/pid").readlink())
    return hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:8]


def _started(pid: int) -> str | None:
    """In clock ticks since boot. None without Linux's /proc."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return "dead" if state in (b"Z", b"X") else fields[18].decode()
    except (OSError, ValueError, IndexError):
        return None
