"""Spans of real frameworks, sent one by one in the order of their ends."""

import gzip

import pytest

from tests.replay.recordings import replayed, spans_of
from tests.serve.scenes import Server
from tests.support.rig import SHARED_DATA, needs_shared_data


@needs_shared_data
@pytest.mark.parametrize("path", sorted((SHARED_DATA / "captures").glob("*.json.gz")), ids=lambda path: path.name)
def test_a_run_is_stopped_if_and_only_if_replay_stops_it(path):
    data = gzip.decompress(path.read_bytes())
    spans = sorted(spans_of(data), key=lambda span: span.end_ns)
    for trace in replayed(data):
        trace_id = int(trace["trace_id"], 16)
        decisions = Server().one_by_one([span for span in spans if span.trace_id == trace_id], trace_id)
        stops = {each["reason"] for each in decisions[:-1] if each["should_stop"]}
        assert stops == ({trace["reason"]} - {"target_met"} if trace["action"] == "stop" else set())
