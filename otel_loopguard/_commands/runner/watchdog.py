"""Ends the running command when the runner dies without a chance to, as by `kill -9`.

This file runs as a process of its own, and imports only the standard library. The runner writes three lines to it for
each command: the file that is its input before it starts, then its process group, and 0 when it has ended.
The system closes the watchdog's input when the runner dies.
"""

import contextlib
import os
import signal
import sys
from pathlib import Path


def groups_under(group: int) -> set[int]:
    """The process group and, on Linux, those that its members have started, as `timeout` and `script` do."""
    processes = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            _, parent, its_group = (folder / "stat").read_bytes().rpartition(b")")[2].split()[:3]
            processes[int(folder.name)] = int(parent), int(its_group)
    groups = {group}
    while True:
        members = {pid for pid, (_, its_group) in processes.items() if its_group in groups}
        started = {its_group for parent, its_group in processes.values() if parent in members}
        if started <= groups:
            return groups
        groups |= started


def signal_groups(groups: set[int], number: int) -> bool:
    """Whether any process was left to get it."""
    was_received = False
    for group in groups:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)
            was_received = True
    return was_received


def _groups_reading(file: str) -> set[int]:
    """Finds a command whose runner died just as it started. Only Linux can."""
    groups = set()
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            pid = int(folder.name)
            # A command leads a session, so this can never be the group that the runner was in.
            if (folder / "fd" / "0").samefile(file) and os.getsid(pid) == pid:
                groups.add(pid)
    return groups


if __name__ == "__main__":
    last = "0"
    for line in sys.stdin.buffer:
        last = os.fsdecode(line.strip())
    for running in {int(last)} - {0} if last.isdigit() else _groups_reading(last):
        signal_groups(groups_under(running), signal.SIGKILL)
