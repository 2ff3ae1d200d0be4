"""Spans of real frameworks, sent one by one in the order of their ends."""

import gzip

import pytest

from tests.replay.recordings import replayed, spans_of
from tests.serve.scenes import Server
from tests.support.rig import SHARED_DATA, needs_shared_data


@needs_shared_data
@pytest.mark.parametrize("path", sorted((SHARED_DATA / "captures").glob("*.json.gz")), ids=lambda path: path.name)
def test_a_run_is_stopped_if_and_only_if_replay_stops_it_and_has_the_totals_of_one_export(path):
    data, one_by_one, at_once = gzip.decompress(path.read_bytes()), Server(), Server()
    spans = sorted(spans_of(data), key=lambda span: span.end_ns)
    at_once.send(spans)
    for trace in replayed(data):
        trace_id = int(trace["trace_id"], 16)
        decisions = one_by_one.one_by_one([span for span in spans if span.trace_id == trace_id], trace_id)
        stops = {each["reason"] for each in decisions[:-1] if each["should_stop"]}
        assert stops == ({trace["reason"]} - {"target_met"} if trace["action"] == "stop" else set())
        assert decisions[-1]["totals"] | {"seconds": 0} == at_once.ask(trace_id)["totals"] | {"seconds": 0}
