"""A judge's verdict is shared, and its words are not."""

import pytest

from tests.integrations.redis.tasks import store_of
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


def test_a_question_is_asked_although_the_worker_was_behind_when_it_took_the_step(make_process, monkeypatch):
    asked = Asked(STUCK)
    workers = [make_process(judged_by(asked)) for _ in range(2)]
    for worker in workers:
        assert not worker.guard.should_stop(loop_id="job")  # which connects
        monkeypatch.setattr(store_of(worker).syncer, "_has_work", lambda: False)  # it learns nothing until it asks
    for number in range(9):
        worker = workers[number % 2]
        with worker.span("task", {"loopguard.id": "job"}):
            guess(worker, number)
        decision = worker.guard.decision(loop_id="job")
        assert worker.guard.force_flush()
    assert (decision.should_stop, decision.reason, len(asked)) == (True, "judged_stuck", 2)
