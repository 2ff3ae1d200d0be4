import pytest

from otel_loopguard import PolicyError
from tests.journal.lines import objects, program, run, written


def test_the_oldest_lines_go_and_the_newest_stay_whole(make_rig, journal):
    rig = make_rig(journal=journal, journal_max_mb=0.05)
    for number in range(60):
        rig.run_errors([2, 1, 0], name=f"run-{number}")
        if number % 20 == 19:
            assert rig.guard.force_flush()
            assert 20_000 < journal.stat().st_size <= 50_000
    names = [loop["orchestratorId"] for loop in objects(journal, "status", "--all")]
    assert (names[-1], "run-0" in names) == ("run-59", False)
    assert (run(journal, "status").stderr, list(journal.parent.iterdir())) == ("", [journal])


def test_several_writers_lose_only_their_oldest_lines(journal, monkeypatch):
    monkeypatch.setenv("LOOPGUARD_JOURNAL_MAX_MB", "0.1")
    code = "for n in range(150):\n    rig.run_errors([0], name=str(n))\n    time.sleep(0.002)"
    assert [each.wait() for each in [program(journal, code) for _ in range(3)]] == [0, 0, 0]
    ended = {}
    for record in written(journal):
        if record["event"] == "loop_end":
            ended.setdefault(record["process"], []).append(int(record["loopName"]))
    assert 0 < sum(map(len, ended.values())) < 450
    assert all(numbers == list(range(numbers[0], 150)) for numbers in ended.values())


@pytest.mark.parametrize("size", ["0", "-1", "nan", "10 MB"])
def test_a_size_that_makes_no_sense_raises_at_construction(make_rig, journal, monkeypatch, size):
    monkeypatch.setenv("LOOPGUARD_JOURNAL_MAX_MB", size)
    with pytest.raises(PolicyError, match="LOOPGUARD_JOURNAL_MAX_MB must be a number of megabytes"):
        make_rig(journal=journal)
