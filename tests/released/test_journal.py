"""A journal that release 0.2.0 wrote opens whole. The other files hold what that release read from it.

It has nested, joined, scored and agent loops, a worker in another process, a reset, a quota, a refusal, a resume and
feedback. Never regenerate these files. Keys may be added to the answers.
"""

import pytest

from tests.released.test_stored_files import HERE, assert_holds, cli, lines_of

JOURNAL = HERE / "journal-0.2.0.jsonl"


def test_every_line_is_read():
    events, complaints = cli("history", 1000, "--journal", JOURNAL)
    assert (events, complaints) == (lines_of(JOURNAL.name), "")


def test_each_loop_adds_up_as_it_did():
    wanted = lines_of("journal-0.2.0.metrics.jsonl")
    # That release rewrote the guard's words for the one loop whose iterations were counted from 1 twice.
    (restarted,) = [loop for loop in wanted if loop["loopId"] == "ticket"]
    for verdict in (restarted, *restarted["verdicts"]):
        verdict.pop("message"), verdict.pop("evidence", None)
    listed, _ = cli("status", "--all", "--journal", JOURNAL)
    assert [loop["loopId"] for loop in listed] == [loop["loopId"] for loop in wanted]
    assert_holds([cli("metrics", loop["loopId"], "--journal", JOURNAL)[0][0] for loop in listed], wanted)


@pytest.mark.parametrize("command", ["graph", "report"])
def test_the_loops_add_up_together_as_they_did(command):
    assert_holds(cli(command, "--journal", JOURNAL)[0], lines_of(f"journal-0.2.0.{command}.jsonl"))
