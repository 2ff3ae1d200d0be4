"""The judge's client against llama.cpp. The model's opinions are printed, and not judged."""

from otel_loopguard import Judge, Policy
from otel_loopguard._commands.doctor.installation import check_judge
from tests.judge.agents import guess, run


def judge_at(base_url):
    seconds = {"wait_seconds": 400, "timeout_seconds": 400}
    return Judge(model="small", base_url=base_url, prompt_characters=3000, max_calls_per_loop=3, **seconds)


def test_a_loop_is_stopped_whatever_the_model_says(base_url, make_rig):
    rig = make_rig(Policy(judge=judge_at(base_url)))
    stop = run(rig, guess, 150)[-1]
    print(f"\n{stop.reason} at step {stop.totals.steps}, {stop.blind_spots}: {stop.message} {stop.advice}")
    assert stop.should_stop
    assert rig.total("loopguard.judge.tokens", **{"token.type": "output"}) > 0


def test_the_doctor_reaches_it(base_url):
    check = check_judge(judge_at(base_url))
    print(f"\n{check}")
    assert "base_url" not in check.cure
