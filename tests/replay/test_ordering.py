"""Recordings that lack spans, repeat them, or have clocks that say too little."""

import itertools

from tests.replay.recordings import (
    command,
    finished,
    json_lines,
    json_of,
    protobuf,
    raw_span,
    replayed,
    request_of,
    run_stuck_agent,
)


def values(loop):
    return [each["value"] for each in loop["timeline"] if each["event"] == "iteration"]


def loops_of(*raw_spans):
    return [loop for trace in replayed(request_of(raw_spans)) for loop in trace["loops"]]


def test_a_trace_split_over_overlapping_files_counts_each_span_once(rig, tmp_path):
    run_stuck_agent(rig)
    spans = finished(rig)
    (tmp_path / "a").write_bytes(json_lines(spans[6:]))
    (tmp_path / "b").write_bytes(protobuf(spans[:10]))
    assert json_of(command("replay", "--json", tmp_path / "a", tmp_path / "b")) == replayed(protobuf(spans))


def test_the_spans_of_a_root_that_never_ended_are_one_loop(rig):
    run_stuck_agent(rig)
    (trace,) = replayed(protobuf(finished(rig)[:-1]))
    (loop,) = trace["loops"]
    assert (loop["reason"], loop["ending"], loop["after_stop"]["steps"]) == ("tool_repeat", "unknown", 3)


def test_iterations_under_wrappers_that_were_filtered_out_are_one_loop():
    (loop,) = loops_of(raw_span(1, 0, 0, 99), *(raw_span(n, 100 + n, n, error_signal=9 - n) for n in (2, 3, 4)))
    assert (values(loop), loop["ending"]) == ([7, 6, 5], "completed")


def test_work_under_a_lost_span_goes_to_the_loop_that_held_it_in_time_unless_two_did():
    def loops(*more):
        holder, work = raw_span(2, 1, 10, 50, loop_name="fix"), raw_span(9, 100, 20, 30, error_signal=4)
        return [loop["loop_name"] for loop in loops_of(raw_span(1, 0, 0, 99), holder, work, *more) if values(loop)]

    assert loops() == ["fix"]
    assert loops(raw_span(3, 2, 15, 40, loop_name="inner")) == ["inner"]
    assert loops(raw_span(3, 2, 15, 40, loop_name="inner"), raw_span(4, 2, 16, 41, loop_name="beside")) == ["fix"]


def test_two_loops_that_lost_their_spans_are_not_mixed():
    outer = [raw_span(n, 100, n, error_signal=90 - n) for n in (1, 2)]
    inner = [raw_span(n, 200, n, score=n) for n in (3, 4)]
    assert [values(loop) for loop in loops_of(*outer, *inner)] == [[89, 88], [3, 4]]


def test_at_one_instant_parents_start_first_and_end_last():
    spans = [
        raw_span(1, loop_name="outer"),
        raw_span(2, 1, error_signal=5),
        raw_span(3, 2, loop_name="inner"),
        raw_span(4, 3, error_signal=7),
    ]
    for order in itertools.permutations(spans):
        found = [(loop["loop_name"], values(loop), loop["ending"]) for loop in loops_of(*order)]
        assert found == [("outer", [5], "completed"), ("inner", [7], "completed")]


def test_attempts_at_one_instant_go_by_their_number_or_else_by_the_file():
    numbered = [raw_span(10 - n, 1, error_signal=n, attempt=n) for n in (3, 1, 2)]
    assert values(loops_of(raw_span(1), *numbered)[0]) == [1, 2, 3]
    assert values(loops_of(raw_span(1), *(raw_span(10 - n, 1, error_signal=n) for n in (3, 1, 2)))[0]) == [3, 1, 2]


def test_children_outside_their_loop_by_a_skewed_clock_still_belong_to_it():
    attempts = [raw_span(2 + n, 1, n * 10**9, error_signal=9 - n) for n in range(3)]
    (loop,) = loops_of(raw_span(1, 0, 10**9 - 5, 10**9 + 5, loop_name="fix"), *attempts)
    assert (loop["loop_name"], values(loop)) == ("fix", [9, 8, 7])


def test_a_long_chain_of_attempts_each_under_the_last_keeps_its_order():
    chain = [raw_span(n, n - 1, n * 10**6, n * 10**6 + 1, error_signal=n) for n in range(2, 2500)]
    (loop,) = loops_of(raw_span(1, loop_name="fix"), *chain)
    assert values(loop) == list(range(2, 2500))


def test_spans_nested_past_the_limit_are_refused():
    result = command("replay", "-", stdin=request_of(raw_span(n, n - 1) for n in range(1, 2002)))
    assert (result.exit_code, "nested past the limit of 2,000 levels" in result.stderr) == (2, True)


def test_spans_that_are_their_own_ancestors_still_count():
    (loop,) = loops_of(raw_span(1, 2), raw_span(2, 1), raw_span(3, 2, error_signal=4))
    assert values(loop) == [4]


def test_runs_with_the_same_seeded_ids_stay_apart():
    def run(start, error):
        return [raw_span(1, 0, start, start + 9, loop_name="fix"), raw_span(2, 1, start + 1, error_signal=error)]

    assert [values(loop) for loop in loops_of(*run(10**9, 2), *run(0, 1))] == [[1], [2]]
