"""Surveys a command. Its Python processes run a probe; any other sends its spans to a receiver on loopback."""

from __future__ import annotations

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

from ..._core.policy import Policy
from .probe import FOLDER, OWN_SETTINGS
from .recordings import survey_recordings
from .survey import Survey


def survey_command(command: Sequence[str], policy: Policy, survey: Survey, *, keeps_stdout: bool) -> list[str]:
    """Returns warnings. Raises `OSError` if the command cannot be started, and `RecordingError` for bad spans."""
    with tempfile.TemporaryDirectory(prefix="loopguard-doctor-") as name:
        folder = Path(name)
        with _receiving(folder) as url:
            status = _run(command, _environment(folder, url), keeps_stdout=keeps_stdout)
        for path in folder.glob("*.survey"):
            survey.add_json(path.read_text())
        warnings = survey_recordings([str(path) for path in folder.glob("*.spans")], policy, survey)
    return [
        *warnings,
        *([f"The command exited with {status}, so it may not have done all its work."] if status else []),
    ]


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
    with subprocess.Popen(command, env=environment, stdout=None if keeps_stdout else sys.__stderr__) as process:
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
