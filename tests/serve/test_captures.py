"""Spans of real frameworks, sent one by one in the order of their ends."""

import gzip

import pytest

from otel_loopguard import Policy
from otel_loopguard._recordings.otlp_json import spans_from_json
from otel_loopguard._replay.player import replay
from otel_loopguard._replay.results import is_cut_off
from tests.serve.scenes import one_by_one
from tests.support.rig import SHARED_DATA, needs_shared_data


@needs_shared_data
@pytest.mark.parametrize("path", sorted((SHARED_DATA / "captures").glob("*.json.gz")), ids=lambda path: path.name)
def test_a_run_is_stopped_if_and_only_if_replay_stops_it(path):
    spans = sorted(spans_from_json(gzip.decompress(path.read_bytes())), key=lambda span: span.end_ns)
    for trace in replay(spans, Policy(), print).traces:
        decisions = one_by_one([span for span in spans if span.trace_id == trace.trace_id], key=trace.trace_id)
        stops = {each["reason"] for each in decisions[:-1] if each["should_stop"]}
        assert stops == ({trace.gravest().reason} if is_cut_off(trace.gravest()) else set())
