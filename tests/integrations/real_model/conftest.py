import socket
import subprocess
import time
from pathlib import Path

import pytest
import requests

from tests.support.rig import ROOT

LLAMA = ROOT / ".envs" / "llama"


@pytest.fixture(scope="session")
def base_url():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--host", "127.0.0.1", "--port", str(port), "-t", "1", "-c", "4096", "-np", "1", "--jinja"]
    files = ["-m", LLAMA / "model.gguf", "--chat-template-file", Path(__file__).with_name("chat.jinja")]
    with subprocess.Popen([LLAMA / "bin" / "llama-server", *options, *files], stderr=subprocess.DEVNULL) as server:
        try:
            while not is_ready(port):
                assert server.poll() is None, "llama-server has ended"
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


def is_ready(port):
    try:
        return requests.get(f"http://127.0.0.1:{port}/health", timeout=30).ok
    except requests.ConnectionError:
        return False
