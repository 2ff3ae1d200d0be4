"""`loopguard demo` reaches the Collector's own OTLP receiver, which otel-tui embeds."""

import os
import pty
import select
import socket
import subprocess
import sys
import termios

import pyte
import pytest

from tests.integrations.backends.programs import eventually, running
from tests.support.ports import free_port

ROWS, COLUMNS = 60, 240
# It draws on its controlling terminal, which a new session gets by opening one.
ON_TERMINAL = 'exec "$@" <>"$0" >&0 2>&0'


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_the_receiver_shows_the_traces_and_metrics(protocol, tmp_path):
    grpc_port, http_port = free_port(), free_port()
    port = grpc_port if protocol == "grpc" else http_port
    keyboard, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (ROWS, COLUMNS))
    screen = pyte.Screen(COLUMNS, ROWS)
    stream = pyte.ByteStream(screen)

    def shows(*words):
        while select.select([keyboard], [], [], 0.05)[0]:
            stream.feed(os.read(keyboard, 65536))
        return all(word in "\n".join(screen.display) for word in words)

    viewer = f"otel-tui --host 127.0.0.1 --grpc {grpc_port} --http {http_port} --disable-internal-metrics".split()
    environment = {"PATH": os.environ["PATH"], "TERM": "xterm", "HOME": str(tmp_path)}
    with running("bash", "-c", ON_TERMINAL, os.ttyname(terminal), *viewer, env=environment, start_new_session=True):
        eventually(lambda: shows("Traces"))
        eventually(lambda: socket.create_connection(("127.0.0.1", port))).close()
        settings = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}", "OTEL_EXPORTER_OTLP_PROTOCOL": protocol}
        demo = subprocess.run(
            [sys.executable, "-m", "otel_loopguard", "demo"], env=os.environ | settings, capture_output=True, text=True
        )
        assert demo.stderr == f"Exported traces and metrics to 127.0.0.1:{port} over {protocol}.\n"
        eventually(lambda: shows("loopguard-demo", "find-root", "invoke_agent stuck-agent"))
        os.write(keyboard, b"\t")
        eventually(lambda: shows("loopguard.decisions", "loopguard.cost.usd", "loopguard.loop.gain"))
    os.close(keyboard)
    os.close(terminal)
