import os
import re
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.ports import free_port

PATIENCE_MS = int(os.environ.get("BROWSER_PATIENCE_MS", "40000"))
expect.set_options(timeout=PATIENCE_MS)


class Command:
    """A `loopguard` command that serves the dashboard, in a process of its own."""

    def __init__(self, *arguments):
        self.process = subprocess.Popen(
            [sys.executable, "-m", "otel_loopguard", *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        said = ""
        while not (match := re.search(r"http://127\.0\.0\.1:(\d+)", said)):
            line = self.process.stdout.readline()
            assert line, said
            said += line
        self.url, self.port = match[0], match[1]

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()


@pytest.fixture
def command():
    started = []

    def start(*arguments):
        started.append(Command(*arguments))
        return started[-1]

    yield start
    for each in started:
        each.kill()


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "loops.jsonl"


@pytest.fixture
def dashboard(command, journal):
    def start(*options, port=None):
        return command("dashboard", "--journal", journal, "--port", port or free_port(), *options)

    return start


@pytest.fixture
def rig(make_rig, journal):
    return make_rig(journal=journal)


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    """Fails the test if a script throws, the page draws nonsense, or it asks anything of another host."""
    with browser.new_context(viewport={"width": 1400, "height": 900}) as context:
        page, errors, requests = context.new_page(), [], []
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("console", lambda message: errors.append(message.text) if _is_fault(message) else None)
        page.on("request", lambda request: requests.append(request.url))
        yield page
    assert errors == []
    assert all(url.startswith("http://127.0.0.1:") for url in requests)


def _is_fault(message):
    return message.type == "error" and not re.match("WebSocket connection|Failed to load resource", message.text)
