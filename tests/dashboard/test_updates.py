"""What a page is told, from a file and from memory."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from websockets.sync.client import connect

from otel_loopguard._core.explanations import EXPLANATIONS
from otel_loopguard._journal import processes
from otel_loopguard._journal.journal import Journal
from otel_loopguard._server import updates
from otel_loopguard._server.actions import Actions
from otel_loopguard._server.dashboard import running_dashboard
from otel_loopguard._server.panels import Address, Panels
from otel_loopguard._server.receiver_app import held_journal
from otel_loopguard._server.updates import Updates
from tests.journal.lines import DAY, finished, fresh, line, objects


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "loops.jsonl"


@pytest.fixture
def page(journal, monkeypatch):
    monkeypatch.setattr(updates, "_RECHECK_SECONDS", 0)
    monkeypatch.setattr(updates, "_REST_FOR_WORK", 0)
    return updates_of(Journal(journal, missing_ok=True))


def updates_of(journal):
    return Updates(Panels(journal, Actions(journal, None, is_allowed=False), None, takes_spans=False))


def append(journal, text):
    with journal.open("a") as file:
        file.write(text)


def wait_for(socket, is_wanted):
    while not is_wanted(message := json.loads(socket.recv(60))):
        pass
    return message


def test_a_running_loop_reaches_the_socket(journal, make_rig):
    with (
        running_dashboard(journal, host="127.0.0.1", port=0) as url,
        connect(url.replace("http", "ws") + "/ws", proxy=None) as socket,
    ):
        assert json.loads(socket.recv(60))["totals"]["loops"] == 0
        for nonsense in ('"unended', "[1]", b"\xff"):
            socket.send(nonsense)
        rig = make_rig(journal=journal)
        with rig.named("live"):
            (loop,) = wait_for(socket, lambda message: "loops" in message)["loops"]
            assert (loop["orchestratorId"], loop["status"]) == ("live", "running")
            socket.send(json.dumps(loop["loopId"]))
            rig.iteration(0)
        message = wait_for(socket, lambda message: (message.get("detail") or {}).get("status") == "completed")
        assert message["detail"]["verdicts"][0]["reason"] == "target_met"


def test_only_what_changed_is_sent(journal, page):
    append(journal, finished("a") + finished("b"))
    assert len(page.next()["loops"]) == 2
    assert page.next() == {}
    append(journal, line("iteration", "b"))
    message = page.next()
    assert [loop["loopId"] for loop in message["loops"]] == [event["loopId"] for event in message["events"]] == ["b"]


def test_a_half_written_line_is_waited_for(journal, page):
    text = line("iteration", tokensUsed=7)
    append(journal, text[:30])
    assert page.next()["source"]["problems"] == []
    append(journal, text[30:])
    assert page.next()["totals"]["tokens"] == 7


def test_a_journal_that_is_pruned_emptied_or_removed_is_read_afresh(journal, page):
    append(journal, finished("old", 40 * DAY) + finished("new"))
    assert page.next()["order"] == ["new", "old"]
    objects(journal, "prune")
    assert page.next()["order"] == ["new"]
    journal.write_text(finished("longer-than-before"))
    assert page.next()["order"] == ["longer-than-before"]
    journal.unlink()
    message = page.next()
    assert (message["reset"], message["order"]) == (True, [])


def test_a_death_shows_although_nothing_is_written(journal, page, monkeypatch):
    append(journal, fresh("loop_start", process=processes.this_process()))
    assert page.next()["totals"]["running"] == 1
    monkeypatch.setattr(processes, "_started", lambda _: "dead")
    assert page.next()["loops"][0]["status"] == "abandoned"


def test_a_file_that_is_no_journal_is_said_to_be_so(journal, page):
    append(journal, "name,tokens\n")
    assert "is not a journal" in page.next()["source"]["problems"][0]


@pytest.mark.parametrize("text", ["", "0", "-1", "1.5", "²", "9" * 5000, "\x00", "\ud800", "%", "_", "'\""])
def test_any_text_in_any_part_of_the_address_is_answered(journal, page, text):
    append(journal, finished("a"))
    for part in Address._fields:
        page.address = Address.parse(json.dumps({"view": "overview", "unknown": 1, part: text}))
        assert json.dumps(page.next(), allow_nan=False)
        assert page.next() == {}


def test_events_in_memory_give_what_the_journal_gives(journal, page, make_rig):
    rig = make_rig(journal=journal)
    held = held_journal(rig.guard._publisher)
    with rig.named("outer"):
        with rig.agent():
            rig.step("search", tokens=990)
        rig.iteration(0)
    rig.guard.force_flush()
    from_memory, from_file = updates_of(held).next(), page.next()
    assert (from_memory["totals"]["loops"], from_memory["totals"]["tokens"]) == (2, 1000)
    for part in ("order", "graph", "totals"):
        assert from_memory[part] == from_file[part]


_ODD = st.sampled_from([True, 0, -3, 2.5, 10**30, 1e307, "", "a, ...", "9-2,0", "long_stall", "\ud800", "\x00", '"]\n'])
_KEYS = st.sampled_from(["step_numbers", "first_step", "tools", "used", "pattern", "iterations_without_progress"])


@settings(derandomize=True, max_examples=60, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from([*EXPLANATIONS, "mine"]), st.dictionaries(_KEYS, _ODD), _ODD)
def test_any_evidence_can_be_explained(reason, evidence, name):
    with Journal.temporary(32) as held:
        held.append(json.loads(line("decision", decision="stop", reason=reason, evidence=evidence, loopName=name)))
        page = updates_of(held)
        page.address = Address(view="overview", loop="a")
        [verdict] = json.loads(json.dumps(page.next(), allow_nan=False))["detail"]["verdicts"]
    assert verdict["explanation"]["ifWrong"]
