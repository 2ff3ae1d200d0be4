"""Whatever the bytes, a reader gives spans that can be replayed, or a `RecordingError`."""

import copy
import gzip
import io
import json
import os
from contextlib import suppress
from functools import cache

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from otel_loopguard import Policy
from otel_loopguard._commands.replay.player import Replay
from otel_loopguard._commands.replay.printout import describe_loop
from otel_loopguard._sources.recordings.errors import RecordingError
from otel_loopguard._sources.recordings.files import Input, gunzip
from otel_loopguard._sources.recordings.otlp_json import spans_from_json
from otel_loopguard._sources.recordings.otlp_protobuf import spans_from_protobuf
from otel_loopguard._sources.recordings.recording import open_recording
from tests.replay.recordings import (
    as_json,
    finished,
    jaeger,
    json_lines,
    langfuse,
    length_prefixed,
    otlp,
    protobuf,
    tempo,
)
from tests.support.rig import Rig

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", "100")),
    suppress_health_check=list(HealthCheck),
)
awkward = [2**64, -1, 10**400, "1e999", "NaN", "", "\ud800", "AAAAAAAAAAE=", "1", "0" * 16, "loopguard.id", "ERROR"]
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.sampled_from(awkward),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["stringValue", "intValue", "doubleValue", "bytesValue", "arrayValue", "values", "key"]),
            inner,
            max_size=2,
        )
    ),
    max_leaves=4,
)


@cache
def sample():
    rig = Rig()
    with rig.named("fix", target=1):
        with rig.agent():
            rig.step("search", is_error=True)
        rig.iteration(3)
        rig.iteration(0)
    rig.provider.shutdown()
    return finished(rig)


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def exercise(data):
    for read in (spans_from_json, spans_from_protobuf, lambda data: gunzip(data, 1 << 20)):
        with suppress(RecordingError):
            read(data)
    try:
        with open_recording() as recording:
            recording.add_stream("fuzz", Input(io.BytesIO(data)))
            traces = list(Replay(recording, Policy()))
    except RecordingError as error:
        message = str(error)
    else:
        message = json.dumps([trace.to_dict() for trace in traces], allow_nan=False)
        assert all(list(describe_loop(loop)) for trace in traces for loop in trace.finished)
    assert message


@pytest.mark.parametrize(
    "write", [otlp, tempo, jaeger, langfuse, lambda spans: [json.loads(s.to_json()) for s in spans]]
)
@seeded
@given(
    changes=st.lists(st.tuples(st.integers(0, 999), st.integers(0, 999) | st.tuples(values)), min_size=1, max_size=3)
)
def test_json_with_values_replaced_or_moved(write, changes):
    document = write(sample())
    found = list(places(document))
    for where, change in changes:
        parent, key = found[where % len(found)]
        if isinstance(change, tuple):
            parent[key] = change[0]
        else:
            alike = [other[key] for other, other_key in found if other_key == key]
            parent[key] = copy.deepcopy(alike[change % len(alike)])
    exercise(as_json(document))


@pytest.mark.parametrize("write", [protobuf, length_prefixed, json_lines, lambda spans: gzip.compress(protobuf(spans))])
@seeded
@given(changes=st.lists(st.tuples(st.integers(0, 9999), st.integers(0, 3) | st.just(9999), st.binary(max_size=3))))
def test_bytes_replaced_or_cut(write, changes):
    data = bytearray(write(sample()))
    for where, length, replacement in changes[:3]:
        start = where % (len(data) + 1)
        data[start : start + length] = replacement
    exercise(bytes(data))
