import os
import stat

import pytest

from otel_loopguard._journal import replacing
from otel_loopguard._journal.processes import this_process
from tests.journal.lines import DAY, finished, line, objects, run

OLD = 40 * DAY


def test_only_old_loops_that_are_over_go_and_the_rest_keep_their_bytes(journal):
    kept = (
        finished("recent", 29 * DAY)
        + line("loop_start", "ended-lately", OLD)
        + line("loop_end", "ended-lately", DAY)
        + line("loop_start", "still-running", OLD, process=this_process())
        + finished("inside-it", OLD, parentLoopId="still-running")
        + "not json\n"
        + line("loop_end", "old", OLD, v=2)
    )
    journal.write_text(finished("old", OLD) + line("heartbeat", ago=OLD) + kept + line("loop_start", "died", OLD))
    journal.chmod(0o640)
    assert objects(journal, "prune") == [{"removedLoops": 2, "removedEvents": 4, "keptLoops": 4, "dryRun": False}]
    assert journal.read_text() == kept
    assert stat.S_IMODE(journal.stat().st_mode) == 0o640
    assert list(journal.parent.iterdir()) == [journal]


@pytest.mark.parametrize("torn", ['{"v":1,"time', '{"timestamp": "20', 'ep","loopId":"a"}', "\0\0\0", "garbage"])
def test_a_pruned_journal_with_only_a_torn_line_is_still_a_journal(journal, torn):
    journal.write_text(finished("old", OLD) + torn + "\n")
    objects(journal, "prune")
    assert torn in journal.read_text()
    assert objects(journal, "status", "--all") == []


def test_feedback_stays_as_long_as_its_loop(journal):
    kept = finished("new", traceId="t") + line("feedback", "t", OLD, success=True)
    journal.write_text(finished("old", OLD) + line("feedback", "old", success=True) + kept)
    objects(journal, "prune")
    assert journal.read_text() == kept


def test_a_dry_run_changes_nothing(journal):
    journal.write_text(before := finished("old", 2 * DAY))
    assert "Would remove 1 loop (3 events)" in run(journal, "prune", "1.5", "--dry-run").stdout
    assert journal.read_text() == before


@pytest.mark.parametrize("days", ["-1", "nan", "inf", "soon"])
def test_days_must_make_sense(journal, days):
    journal.write_text(before := finished("old", OLD))
    assert run(journal, "prune", days).exit_code == 2
    assert journal.read_text() == before


def test_a_link_stays_a_link(journal):
    journal.write_text(finished("old", OLD))
    link = journal.with_name("link")
    link.symlink_to(journal)
    objects(link, "prune")
    assert (link.is_symlink(), journal.read_text()) == (True, "")


@pytest.fixture
def meanwhile(monkeypatch):
    """Runs an action once, after prune has made its copy and before it takes the lock."""

    def arrange(action):
        actions, locked = [action], replacing.locked

        def act_then_lock(descriptor):
            while actions:
                actions.pop()()
            return locked(descriptor)

        monkeypatch.setattr(replacing, "locked", act_then_lock)

    return arrange


def append(journal, text):
    with journal.open("a") as file:
        file.write(text)


def test_what_is_appended_meanwhile_stays_and_a_loop_that_resumes_keeps_its_past(journal, meanwhile):
    late = finished("new") + line("loop_start", "resumed")
    journal.write_text(finished("old", OLD) + finished("resumed", OLD) + late[:20])
    meanwhile(lambda: append(journal, late[20:]))
    assert objects(journal, "prune")[0]["removedLoops"] == 1
    assert journal.read_text() == finished("resumed", OLD) + late


def test_a_writer_without_the_lock_that_had_the_old_file_open(journal, monkeypatch):
    journal.write_text(finished("old", OLD))
    with journal.open("ab", buffering=0) as file:
        monkeypatch.setattr(replacing.time, "sleep", lambda _: file.write(finished("new").encode()))
        objects(journal, "prune")
    assert journal.read_text() == finished("new")


def test_two_prunes_at_once(journal, meanwhile):
    journal.write_text(finished("old", OLD) + finished("older", 2 * OLD))

    def prune_and_append():
        objects(journal, "prune", "60")
        append(journal, finished("new"))

    meanwhile(prune_and_append)
    objects(journal, "prune")
    assert journal.read_text() == finished("new")


def test_a_full_disk_leaves_the_journal_as_it_was(journal, monkeypatch):
    def no_space(_):
        raise OSError(28, "No space left on device")

    journal.write_text(before := finished("old", OLD) + finished("new"))
    monkeypatch.setattr(os, "fsync", no_space)
    result = run(journal, "prune")
    assert result.exit_code == 2
    assert "No space left" in result.stderr
    assert journal.read_text() == before
    assert list(journal.parent.iterdir()) == [journal]
