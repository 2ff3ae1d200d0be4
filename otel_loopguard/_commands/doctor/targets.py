"""Surveys recordings, or a command: its Python processes run a probe, and any other exports to loopback."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from ..._core.checks import InputError
from ..._core.policy import Policy
from ..._sources.recordings.recording import open_recording
from ..replay.player import Replay
from .probe import FOLDER, OWN_SETTINGS
from .survey import Survey


def survey_recordings(paths: Sequence[str], policy: Policy, survey: Survey) -> list[str]:
    """Returns warnings about the files, and raises `RecordingError`."""
    with open_recording() as recording:
        for path in paths:
            recording.add(path)
        for trace in Replay(recording, policy, survey.listen, asking="never"):
            for span in trace.spans:
                with suppress(Exception):  # the replay has reported it
                    survey.add_span(span, span.values, None, policy.prices)
        return list(recording.warnings)


def survey_command(command: Sequence[str], policy: Policy, survey: Survey, *, keeps_stdout: bool) -> list[str]:
    """Returns warnings. Raises `InputError` if the command cannot be started, or its spans are bad."""
    with tempfile.TemporaryDirectory(prefix="loopguard-doctor-") as name:
        folder = Path(name)
        with _receiving(folder) as url:
            status = _run(command, _environment(folder, url), keeps_stdout=keeps_stdout)
        for path in folder.glob("*.survey"):
            survey.add_json(path.read_text())
        warnings = survey_recordings([str(path) for path in folder.glob("*.spans")], policy, survey)
    if status:
        warnings.append(f"The command exited with {status}, so it may not have done all its work.")
    return warnings


def _environment(folder: Path, url: str) -> dict[str, str]:
    export = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": url, "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"}
    search_path = filter(None, [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")])
    return {
        **os.environ,
        **export,
        FOLDER: str(folder),
        OWN_SETTINGS: json.dumps({name: os.environ.get(name) for name in export}),
        "PYTHONPATH": os.pathsep.join(search_path),
    }


def _run(command: Sequence[str], environment: dict[str, str], *, keeps_stdout: bool) -> int:
    try:
        process = subprocess.Popen(command, env=environment, stdout=None if keeps_stdout else sys.__stderr__)
    except OSError as error:
        raise InputError(f"{command[0]} could not be run: {error.strerror}.") from None
    with process:
        # Ctrl-C reaches the command too, and is how a server is ended. A second one ends the doctor.
        with suppress(KeyboardInterrupt):
            return process.wait()
        try:
            process.wait()
        finally:
            process.kill()
        return 0


@contextmanager
def _receiving(folder: Path) -> Iterator[str]:
    path = f"/{uuid.uuid4().hex}/v1/traces"

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_POST(self) -> None:
            if self.path != path:
                self.send_error(404)
                return
            if body := b"".join(self._chunks()):
                (folder / f"{uuid.uuid4()}.spans").write_bytes(body)
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def _chunks(self) -> Iterator[bytes]:
            if "Content-Length" in self.headers:
                yield self.rfile.read(int(self.headers["Content-Length"]))
                return
            while size := int(self.rfile.readline().partition(b";")[0], 16):
                yield self.rfile.read(size)
                self.rfile.readline()
            self.rfile.readline()

        def log_message(self, *_: Any, **__: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}{path}"
        finally:
            server.shutdown()
