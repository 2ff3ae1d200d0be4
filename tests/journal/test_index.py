"""The index is only ever a faster way to the same answers."""

import os
import random
import shutil
import sqlite3
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from otel_loopguard._journal import database
from otel_loopguard._journal.format import JournalError
from otel_loopguard._journal.journal import Journal
from otel_loopguard._journal.report.data import report_of
from tests.journal.lines import DAY, finished, line, metrics, objects, run

PADDING = " " * 300_000 + "\n"


@pytest.fixture
def index(journal):
    """Of a journal that is large enough to have one."""
    journal.write_text(PADDING + finished("old", 40 * DAY) + finished("new"))
    assert ids(journal) == ["old", "new"]
    return journal.with_name(".loops.jsonl.index")


def ids(journal):
    return [loop["loopId"] for loop in objects(journal, "status", "--all")]


def append(journal, text):
    with journal.open("a") as file:
        file.write(text)


def test_a_journal_that_is_dropped_leaves_nothing_open():
    program = (
        "import gc\n"
        "from otel_loopguard._journal.journal import HeldLines, Journal\n"
        "print(Journal(HeldLines(None)).revision)\n"
        "gc.collect()"
    )
    ran = subprocess.run([sys.executable, "-W", "always", "-c", program], capture_output=True, text=True, check=True)
    assert (ran.stdout, ran.stderr) == ("0\n", "")


def test_a_second_reading_takes_only_what_was_appended(journal, index, monkeypatch):
    append(journal, line("iteration", "new", tokensUsed=7))
    monkeypatch.setattr("otel_loopguard._journal.index._start_empty", None)
    assert metrics(journal, "new")["totalTokens"] == 7


@pytest.mark.parametrize(
    "harm",
    [
        lambda index: index.unlink(),
        lambda index: index.write_bytes(b"not a database" * 100),
        lambda index: os.truncate(index, 5000),
        lambda index: sqlite3.connect(index).executescript("PRAGMA user_version = 1").connection.close(),
        lambda index: sqlite3.connect(index).executescript("UPDATE loops SET summary = '['").connection.close(),
    ],
    ids=["deleted", "overwritten", "cut", "another-version", "damaged-row"],
)
def test_it_is_built_again_even_under_a_reader(journal, index, harm):
    with Journal(journal) as reader:
        reader.refresh()
        harm(index)
        append(journal, finished("later"))
        reader.refresh()
        assert reader.search()["total"] == len(reader.search()["loops"]) == 3
    assert ids(journal) == ["old", "new", "later"]
    assert index.read_bytes().startswith(b"SQLite")


def test_it_follows_pruning_rotation_and_edits(journal, index):
    with Journal(journal, missing_ok=True) as reader:

        def listed():
            reader.refresh()
            return [loop["loopId"] for loop in reader.search()["loops"]]

        assert listed() == ["new", "old"]
        generation = reader.generation
        objects(journal, "prune")
        assert reader.detail("old") is None
        assert (listed(), reader.generation != generation) == (["new"], True)
        journal.rename(journal.with_suffix(".1"))
        assert listed() == []
        journal.write_text(PADDING + finished("one") + PADDING)
        assert listed() == ["one"]
        journal.write_text(PADDING + finished("two") + PADDING)
        os.utime(journal, (1, 1))
        assert listed() == ["two"]
        journal.write_text(PADDING + finished("six") + finished("ten") + PADDING)
        assert listed() == ["ten", "six"]


@pytest.mark.parametrize("has_index", [True, False])
def test_a_read_only_folder(journal, index, has_index):
    # Root can write anywhere, so it first becomes a user who cannot.
    code = (
        "import os, sys; from otel_loopguard._journal.journal import Journal\n"
        "if os.geteuid() == 0: os.setuid(65534)\n"
        "journal = Journal(sys.argv[1]); print(journal.totals()['loops'], journal.problems())"
    )
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copy(journal, folder))
        if has_index:
            ids(copy)
        append(copy, finished("later"))
        for path in (*(before := sorted(copy.parent.iterdir())), copy.parent):
            path.chmod(0o555)
        assert subprocess.check_output([sys.executable, "-c", code, copy], text=True) == "3 []\n"
        assert (sorted(copy.parent.iterdir()), len(before)) == (before, 1 + has_index)


def test_a_reader_that_holds_the_lock_for_ever_stops_no_other(journal, index, monkeypatch):
    monkeypatch.setattr(database, "_WAIT_SECONDS", 0.01)
    append(journal, finished("later"))
    holder = sqlite3.connect(index, isolation_level=None)
    holder.execute("BEGIN IMMEDIATE")
    assert ids(journal) == ["old", "new", "later"]
    holder.close()


def test_several_processes_build_it_at_once(journal):
    journal.write_text("".join(finished(f"loop-{number}") for number in range(1500)))
    code = (
        "import sys; from otel_loopguard._journal.journal import Journal\n"
        "journal = Journal(sys.argv[1])\n"
        "while journal.refresh(0.005) < 1: pass\n"
        "print(journal.totals()['loops'], journal.graph()[0]['totalIterations'], journal.generation)"
    )
    readers = [subprocess.Popen([sys.executable, "-c", code, journal], stdout=subprocess.PIPE) for _ in range(3)]
    (answer,) = {reader.communicate()[0] for reader in readers}
    assert answer.split()[:2] == [b"1500", b"1"]


def test_it_is_no_more_readable_than_the_journal(journal, index):
    index.unlink()
    journal.chmod(0o640)
    ids(journal)
    assert stat.S_IMODE(index.stat().st_mode) == 0o640


def test_a_file_that_is_no_journal_gets_no_index(journal):
    journal.write_text("name,tokens\n" + PADDING)
    with Journal(journal, missing_ok=True) as reader:
        with pytest.raises(JournalError, match="not a journal"):
            reader.refresh()
        assert reader.totals()["loops"] == 0
    assert list(journal.parent.iterdir()) == [journal]


def test_a_half_written_line_is_waited_for(journal):
    text = line("iteration", tokensUsed=7)
    journal.write_text(text + text[:30])
    assert "still being written" in run(journal, "status").stderr
    with Journal(journal) as reader:
        reader.refresh()
        append(journal, text[30:])
        reader.refresh()
        assert (reader.totals()["tokens"], reader.problems()) == (14, [])


def test_a_pipe_is_read_too(journal):
    command = [sys.executable, "-m", "otel_loopguard", "status", "--all", "--journal", "/dev/stdin"]
    assert b"piped" in subprocess.check_output(command, input=finished("piped").encode())


@pytest.mark.parametrize("seed", range(10))
def test_reading_line_by_line_gives_what_reading_at_once_does(journal, seed):
    chance, lines = random.Random(seed), []
    for ago in range(9000, 8900, -1):
        number = chance.randrange(12)
        event = chance.choice(["loop_start", "step", "step", "iteration", "decision", "loop_end", "feedback"])
        fields = {"traceId": f"t{number % 2}", "parentLoopId": f"l{number // 3 - 1}", "loopName": f"n{number % 3}"}
        fields |= {
            "tokensUsed": chance.randrange(99),
            "costUsd": chance.choice([None, 0.25]),
            "totalTokens": 9000 - ago,
        }
        fields |= {"workerId": chance.choice([None, None, "n0", "w"]), "success": chance.choice([True, False])}
        if event == "decision":
            fields |= {"decision": "stop", "reason": "stalled", "enforced": chance.random() < 0.3}
        lines.append(line(event, f"l{number}", ago, **fields))

    def answers(reader):
        nodes = [node | {"workers": sorted(node["workers"], key=str)} for node in reader.graph()]
        loops = [reader.detail(each["loopId"]) for each in reader.overviews()]
        loops = [each | {"revision": 0, "innerLoops": len(each["innerLoops"])} for each in loops]
        return loops, sorted(nodes, key=str), report_of(reader)

    with Journal(journal) as by_line, Journal(journal) as at_once:
        for each in lines:
            append(journal, each)
            by_line.refresh()
        at_once.refresh()
        assert answers(by_line) == answers(at_once)


def test_history_ends_when_the_file_is_emptied_under_it(journal):
    journal.write_text("".join(finished(f"loop-{number}") for number in range(300)))

    def read_back(snapshot):
        records = snapshot.records_backwards(0, journal.stat().st_size)
        next(records)
        os.truncate(journal, 0)
        return len(list(records))

    with Journal(journal) as opened:
        opened.refresh()
        assert 0 < opened.read(read_back) < 899
