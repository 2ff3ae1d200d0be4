import json
import os
import re
import signal
import socket
import subprocess
import sys

import httpx
import pytest
from websockets.sync.client import connect

from tests.journal.lines import finished, run


def test_it_serves_until_interrupted(tmp_path):
    journal = tmp_path / "loops.jsonl"
    journal.touch()
    command = [sys.executable, "-m", "otel_loopguard", "dashboard", "--journal", str(journal), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0]
            assert "<title>loopguard</title>" in httpx.get(url, trust_env=False, timeout=60).text
            process.send_signal(signal.SIGINT)
            assert (process.stderr.read(), process.wait()) == ("", 0)
        finally:
            process.kill()


def test_the_page_of_serve_reads_a_journal_in_the_home_folder(tmp_path):
    (tmp_path / "loops.jsonl").write_text(finished("a"))
    command = [sys.executable, "-m", "otel_loopguard", "serve", "--journal=~/loops.jsonl", "--port", "0"]
    environment = os.environ | {"HOME": str(tmp_path)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            address = re.search(r"127\.0\.0\.1:\d+", process.stderr.readline())[0]
            with connect(f"ws://{address}/ws", proxy=None, open_timeout=60) as page:
                assert json.loads(page.recv())["totals"]["loops"] == 1
        finally:
            process.kill()


def test_a_busy_port(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run(tmp_path / "loops.jsonl", "dashboard", "--port", str(taken.getsockname()[1]))
    assert result.exit_code == 2
    assert "is in use" in result.stderr


def test_a_missing_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    result = run(tmp_path / "loops.jsonl", "dashboard", "--port", "0")
    assert result.exit_code == 2
    assert "[server]" in result.stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--port", "70000"], "0 to 65535"),
        (["--redis-url", "redis://127.0.0.1:1"], "needs --allow-writes or a token"),
        (["--allow-writes", "--redis-url", "127.0.0.1:1"], "redis://"),
        (["--token", "two words"], "without spaces"),
        (["--trace-url", "javascript:show({trace_id})"], "--trace-url must be like"),
        (["--trace-url", "http://localhost/trace/"], "--trace-url must be like"),
    ],
)
def test_wrong_settings(tmp_path, options, cause):
    result = run(tmp_path / "loops.jsonl", "dashboard", "--port", "0", *options)
    assert result.exit_code == 2
    assert cause in result.stderr
