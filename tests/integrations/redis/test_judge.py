"""A judge's verdict is shared, and its words are not."""

import pytest

from tests.judge.agents import REASON, STUCK, Asked, guess, judged_by


@pytest.mark.parametrize("record_words", [False, True])
def test_another_process_sees_the_stop_and_its_words_only_if_they_are_recorded(
    make_process, redis_server, record_words
):
    asked = Asked(STUCK)
    rig = make_process(judged_by(asked, record_words=record_words))
    for number in range(9):
        with rig.named("job", id="job-7"):
            guess(rig, number)
            own = rig.guard.decision()
    rig.guard.flush()
    other = make_process().guard.decision(loop_id="job-7")
    assert (own.should_stop, other.should_stop, other.reason, len(asked)) == (True, True, "judged_stuck", 2)
    stored = b"".join(map(redis_server.client.dump, redis_server.client.keys()))
    assert (REASON in own.message, REASON in other.message) == (True, record_words)
    assert record_words or b"hunter2" not in stored
