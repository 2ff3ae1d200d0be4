import pytest

from otel_loopguard import Policy, PolicyError, Risk, resume
from tests.support.rig import trace_id

BY_ERRORS = Risk(warn_at=0.4, stop_at=0.7, weights={"errors_fast": 1})


def actions(rig, errors, start=0):
    seen = []
    for number, is_error in enumerate(errors, start):
        rig.step("read", {"page": number}, f"Page {number}", is_error=is_error)
        seen.append(rig.guard.decision().action)
    return seen


def test_it_warns_then_stops_and_names_what_weighed_most(make_rig):
    rig = make_rig(Policy(risk=BY_ERRORS, detectors=[]))
    with rig.agent():
        assert actions(rig, [0, 1, 0, 1, 1]) == ["continue", "warn", "continue", "warn", "stop"]
        decision = rig.guard.decision()
    assert (decision.reason, decision.evidence["features"], decision.evidence["score"]) == ("risk", "errors", 0.812)


def test_a_high_first_score_is_only_a_warning(make_rig):
    rig = make_rig(Policy(risk=BY_ERRORS, detectors=[]))
    with rig.agent():
        assert actions(rig, [1, 1]) == ["warn", "stop"]


def test_half_a_step_is_not_scored(make_rig):
    rig = make_rig(Policy(risk=Risk(warn_at=-0.5, stop_at=-0.5, weights={"calls_fast": -1})))
    with rig.agent():
        assert actions(rig, [0, 0, 0]) == ["continue"] * 3
    assert rig.decisions == []


def test_a_step_cap_warns_first_and_a_resume_starts_it_afresh(make_rig):
    rig = make_rig(Policy(risk=Risk(stop_after=3)))
    with rig.agent() as span:
        assert actions(rig, [0] * 3) == ["continue", "warn", "stop"]
        resume(trace_id(span))
        assert actions(rig, [0] * 3, start=3) == ["continue", "warn", "stop"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stop_at": 1}, "go together"),
        ({"warn_at": 2, "stop_at": 1, "weights": {"steps": 1}}, "a warning comes first"),
        ({"weights": {"error_fast": 1}}, "Did you mean 'errors_fast'"),
        ({"weights": {"steps": float("nan")}}, "weights.steps must be a finite number"),
        ({"weights": [1]}, "must map names to numbers"),
        ({"stop_after": 1}, "at least 2"),
    ],
)
def test_wrong_settings_are_refused(settings, message):
    with pytest.raises(PolicyError, match=message):
        Risk(**settings)
