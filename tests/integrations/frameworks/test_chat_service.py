"""examples/chat_service, served by uvicorn."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
import requests

from tests.integrations.frameworks.model_server import ANSWER
from tests.support.rig import ROOT

EXAMPLE = ROOT / "examples" / "chat_service"
NO_PARCEL = "I could not find your parcel. The carrier has no record of it."


@contextmanager
def serving(**variables):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "uvicorn", "--app-dir", EXAMPLE, "--fd", str(listener.fileno()), "app:app"]
        env = {**os.environ, "OPENAI_MODEL": "", "LOOPGUARD_RAISE_FAULTS": "1", **variables}
        with subprocess.Popen(command, env=env, pass_fds=[listener.fileno()], stderr=subprocess.PIPE, text=True) as app:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                app.terminate()
            log = app.communicate()[1]
    assert [line for line in log.splitlines() if not line.startswith("INFO")] == []


@pytest.fixture(scope="module")
def url():
    with serving() as url:
        yield url


def post(url, **body):
    """The lines of the stream."""
    response = requests.post(url, json=body, timeout=90)
    response.raise_for_status()
    return [json.loads(line) for line in response.text.splitlines()]


def text_of(lines):
    return "".join(line["text"] for line in lines)


def times_refunded(url, order):
    return requests.get(f"{url}/refunds", timeout=10).json().count(order)


def test_an_order_is_refunded_once_in_a_turn(url):
    lines = post(f"{url}/chats/1/messages", text="Please refund order 7.")
    assert lines == [{"text": "Your order is refunded."}, {"text": " The money will be with you in a few days."}]
    assert times_refunded(url, 7) == 1


def test_a_stuck_run_streams_a_final_answer_and_no_advice(url):
    assert text_of(post(f"{url}/chats/2/messages", text="Where is my parcel, order 8?")) == NO_PARCEL


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ({"approved": True, "guidance": "Ask the warehouse."}, "Order 9 leaves the warehouse tomorrow."),
        ({"approved": False}, NO_PARCEL),
    ],
)
def test_a_run_waits_for_an_approval(url, reply, answer):
    chat = f"{url}/chats/{reply['approved']}"
    [asked] = post(f"{chat}/messages", text="Where is my parcel, order 9?", on_stop="ask")
    assert "track_parcel" in asked["approval"]
    assert text_of(post(f"{chat}/approval", **reply)) == answer
    assert requests.post(f"{chat}/approval", json=reply, timeout=10).status_code == 409


def test_a_refund_still_counts_after_an_approval(url):
    post(f"{url}/chats/4/messages", text="Refund order 10 and find the parcel.", on_stop="ask")
    post(f"{url}/chats/4/approval", approved=True, guidance="Refund it.")
    assert times_refunded(url, 10) == 1


def test_it_uses_an_openai_compatible_address(server):
    talk = server.begin("parcel")
    with serving(OPENAI_MODEL="gpt-4o-mini") as url:
        assert text_of(post(f"{url}/chats/1/messages", text=talk.task)) == ANSWER
    assert (len(talk.requests), talk.tools_allowed(5)) == (6, [])
