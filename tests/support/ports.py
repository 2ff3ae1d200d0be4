"""Ports for programs that cannot pick their own, or that start again on the same one."""

import fcntl
import os
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

# The system gives out only higher ones, so no other socket takes a port between its choice and its use.
_unused = iter(range(11_000, 16_000))
# Suites run side by side. A process locks the byte with its port's number until it ends.
_claims = os.open(Path(tempfile.gettempdir(), f"loopguard-ports-{os.getuid()}.lock"), os.O_CREAT | os.O_WRONLY, 0o600)


def free_port():
    for port in _unused:
        with suppress(OSError), socket.socket() as probe:
            fcntl.lockf(_claims, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no port is free")
