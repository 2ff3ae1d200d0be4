"""Runs commands, without a shell, each in a process group that is killed when the command or the runner ends."""

import contextlib
import errno
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from . import watchdog
from .arguments import Command, as_argument, fill_in, reads_stdin
from .loop_file import LoopError
from .streams import Reader, Stream

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 2.0


class Finished(NamedTuple):
    """A command that has ended."""

    command: Command
    exit_code: int
    output: str
    """The start and the end of standard output, and then of standard error."""
    seconds: float
    was_cut_short: bool

    @property
    def succeeded(self) -> bool:
        return self.exit_code == 0 and not self.was_cut_short


class Commands:
    """Runs one command at a time, under a watchdog. It shares `locks`, so they are held until the command is dead."""

    def __init__(self, locks: Sequence[int]) -> None:
        try:
            self._watchdog = subprocess.Popen(
                [sys.executable, "-I", "-S", watchdog.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                pass_fds=locks,
                start_new_session=True,
            )
        except OSError as error:
            raise LoopError(f"cannot start {sys.executable} to watch the commands ({error.strerror})") from None

    def close(self) -> None:
        self._watchdog.communicate()

    def run(
        self,
        command: Command,
        folder: Path,
        environment: Mapping[str, str],
        must_end: Callable[[], bool],
        prompt: str | None,
        *,
        is_trusted: bool = False,
        readers: tuple[Reader | None, Reader | None] = (None, None),
    ) -> Finished:
        """The prompt replaces {prompt}, or is in the file that replaces {prompt_file}, or else is standard input."""
        started = time.monotonic()
        stdout, stderr = map(Stream, readers)
        # Encoded here as UTF-8, because under cron the locale's encoding is often ASCII.
        data = (prompt or "").replace("\0", "\ufffd").encode(errors="replace")
        with tempfile.TemporaryDirectory(prefix="loopguard-prompt-") as scratch, _noting_ctrl_z() as ctrl_z:
            prompt_file, stdin = Path(scratch, "prompt.md"), Path(scratch, "input")
            prompt_file.write_bytes(data)
            stdin.write_bytes(data if reads_stdin(command, is_trusted=is_trusted) else b"")
            text = os.fsdecode(data)
            words = command if prompt is None else fill_in(command, text, prompt_file, is_trusted=is_trusted)
            self._tell_watchdog(stdin)
            try:
                with stdin.open("rb") as file:
                    process = subprocess.Popen(
                        [as_argument(word) for word in words],
                        stdin=file,
                        stdout=subprocess.PIPE,
                        stderr=subprocess.PIPE,
                        cwd=folder,
                        env={**environment, "PWD": str(folder)},
                        start_new_session=True,
                    )
            except OSError as error:
                raise LoopError(_start_problem(command, len(data), folder, error)) from None
            self._tell_watchdog(process.pid)
            with process:
                was_cut_short = _watch(process, stdout, stderr, must_end, ctrl_z)
                self._tell_watchdog(0)
        output = "\n".join(filter(None, (stdout.close(), stderr.close())))
        return Finished(command, process.returncode, output, time.monotonic() - started, was_cut_short)

    def _tell_watchdog(self, line: Path | int) -> None:
        assert self._watchdog.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # the run is still good without it
            self._watchdog.stdin.write(os.fsencode(f"{line}\n"))


@contextlib.contextmanager
def noting_signals(received: list[int]) -> Iterator[None]:
    """Adds each signal that ends a run to `received`, without raising, so that no write is left half done."""
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup ignores it
        numbers.append(signal.SIGHUP)
    before = {each: signal.signal(each, lambda number, _: received.append(number)) for each in numbers}
    try:
        yield
    finally:
        if signal.SIGHUP in received:  # a second is coming, as both the shell and the system send one
            before[signal.SIGHUP] = signal.SIG_IGN
        for number, handler in before.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def _noting_ctrl_z() -> Iterator[list[int]]:
    """A command has a session of its own, which the terminal's Ctrl-Z does not reach."""
    received: list[int] = []
    before = signal.getsignal(signal.SIGTSTP)
    if before is signal.SIG_DFL:
        signal.signal(signal.SIGTSTP, lambda number, _: received.append(number))
    try:
        yield received
    finally:
        signal.signal(signal.SIGTSTP, before)
        if received:  # it came as the command ended
            signal.raise_signal(signal.SIGTSTP)


def _suspend_with(group: int) -> None:
    """Returns when the runner is continued."""
    groups = watchdog.groups_under(group)
    watchdog.signal_groups(groups, signal.SIGSTOP)  # a group without a terminal ignores SIGTSTP
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTSTP)
    signal.signal(signal.SIGTSTP, handler)
    watchdog.signal_groups(groups, signal.SIGCONT)


def _watch(
    process: subprocess.Popen[bytes], stdout: Stream, stderr: Stream, must_end: Callable[[], bool], ctrl_z: list[int]
) -> bool:
    """Reads until the command ends, or `must_end` says to end it. Returns whether it was cut short."""
    groups = {process.pid}
    with selectors.DefaultSelector() as selector:
        for pipe, stream in ((process.stdout, stdout), (process.stderr, stderr)):
            assert pipe is not None
            selector.register(pipe, selectors.EVENT_READ, stream)
        try:
            while process.poll() is None and not must_end():
                _read(selector, _POLL_SECONDS)
                if ctrl_z:
                    ctrl_z.clear()
                    _suspend_with(process.pid)
            if was_cut_short := process.poll() is None:
                groups = watchdog.groups_under(process.pid)
            deadline = time.monotonic() + _GRACE_SECONDS
            watchdog.signal_groups(groups, signal.SIGTERM)
            while watchdog.signal_groups(groups, 0) and time.monotonic() < deadline:
                _read(selector, _POLL_SECONDS)
                process.poll()
        finally:
            watchdog.signal_groups(groups, signal.SIGKILL)
        # A process that has left the group may hold the pipes for ever, so do not wait for their end.
        deadline = time.monotonic() + _GRACE_SECONDS
        while _read(selector, 0) and time.monotonic() < deadline:
            pass
    return was_cut_short


def _read(selector: selectors.BaseSelector, seconds: float) -> bool:
    """Whether any pipe had data or was closed."""
    ready = selector.select(seconds if selector.get_map() else seconds / 10)
    for key, _ in ready:
        if chunk := os.read(key.fd, 1 << 16):
            key.data.add(chunk)
        else:
            selector.unregister(key.fileobj)
    return bool(ready)


def _start_problem(command: Command, prompt_bytes: int, folder: Path, error: OSError) -> str:
    if error.errno == errno.E2BIG:
        return (
            f"the prompt, of {prompt_bytes:,} bytes, is too long for an argument. "
            "Use {prompt_file}, or remove {prompt} to send it on standard input"
        )
    return f"cannot start {command[0]} in {folder} ({error.strerror}). Check its path and, for a worktree, commit it"
