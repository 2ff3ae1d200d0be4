"""What the dashboard asks of a journal."""

import json

import pytest

from otel_loopguard._journal.journal import Journal
from tests.journal.lines import finished, fresh, line


@pytest.fixture
def opened(journal):
    with Journal(journal, missing_ok=True) as reader:
        yield reader


def stopped(loop_id, ago, *, enforced, **fields):
    return line("loop_end", loop_id, ago, decision="stop", reason="tool_repeat", enforced=enforced, **fields)


def test_history_reads_back_over_lines_of_any_length(journal):
    ids = [f"loop-{number}" for number in range(60)]
    journal.write_text("".join(line("loop_start", each, notes="x" * 17 * number**2) for number, each in enumerate(ids)))
    with Journal(journal) as opened:
        opened.refresh()
        latest = opened.history(100)
        assert [each.record.loop_id for each in latest] == ids
        assert opened.history(100, after=latest[20].position) == latest[21:]


def test_search_covers_the_whole_journal_in_pages(journal, opened):
    loops = [finished(f"l{n}", 1000 - n, orchestratorId=f"Ärger-{n}", traceId=f"trace{n}x") for n in range(600)]
    stops = [stopped(f"l{n}", 1000 - n, enforced=n % 20 == 0) for n in range(0, 600, 10)]
    journal.write_text(fresh("loop_start", "live", 2000) + "".join(loops + stops) + line("loop_start", "died", 9000))
    opened.refresh()
    pages = [opened.search(offset=offset, limit=250) for offset in (0, 250, 500)]
    listed = [loop["loopId"] for page in pages for loop in page["loops"]]
    assert listed == ["live", *(f"l{n}" for n in reversed(range(600))), "died"]
    totals = opened.totals()
    assert (totals["loops"], totals["stopped"], totals["wouldStop"]) == (602, 30, 30)
    assert (totals["running"], totals["abandoned"]) == (1, 1)
    filters = [{"outcome": "stopped"}, {"outcome": "would_stop"}, {"status": "running"}, {"status": "abandoned"}]
    assert [opened.search(**each)["total"] for each in filters] == [30, 30, 1, 1]
    found = [opened.search(text)["total"] for text in ("äRGER-599", "TRACE3x", "tool repeat", "%", "'", "\ud800")]
    assert found == [1, 1, 60, 0, 0, 0]


def test_any_trace_of_a_loop_finds_it(journal, opened):
    journal.write_text(finished("chat", traceId="aa") + finished("chat", traceId="bb"))
    assert [opened.find(each) for each in ("aa", "BB", "ch", "zz", "")] == [["chat"], ["chat"], ["chat"], [], []]


def test_points_come_in_pages_and_the_best_is_always_there(journal, opened):
    with journal.open("w", buffering=1) as file:
        for number in range(1, 301):
            file.write(line("iteration", iterationNum=number, value=abs(number - 7)))
            if number % 70 == 0:
                opened.refresh()
    opened.refresh()
    latest, earlier = opened.detail("a"), opened.detail("a", limit=30, before=101)
    assert (latest["trajectory"][0]["iterationNum"], latest["earlierPoints"]) == (101, 100)
    assert (latest["bestPoint"]["iterationNum"], latest["bestPoint"]["value"]) == (7, 0)
    assert [point["iterationNum"] for point in earlier["trajectory"]] == list(range(71, 101))
    assert earlier["earlierPoints"] == 70


def test_events_go_on_from_a_position(journal, opened):
    journal.write_text(finished("a", orchestratorId="job") + line("heartbeat") * 2000)
    events = opened.events()
    assert [(each["event"], each["orchestratorId"]) for each in events[1:]] == [
        ("iteration", "job"),
        ("loop_end", "job"),
    ]
    assert opened.events(after=events[1]["position"]) == events[2:]


def test_a_journal_without_a_file_forgets_the_oldest():
    with Journal.temporary(max_mb=0.05) as held:
        for number in range(1000):
            held.append(json.loads(line("loop_end", f"l{number}")))
        held.refresh()
        assert held.has_forgotten
        assert (held.detail("l0"), held.detail("l999")["status"], held.problems()) == (None, "completed", [])
