"""Whatever a span holds, reading it is no fault. The spans are real ones with a few values damaged."""

import gzip
import json
import random

import pytest

from otel_loopguard import decision
from tests.dialects.setups import CAPTURES

JUNK = [None, 7, -1, 1e308, True, "", "text", [], {}, [[]], [None], {"type": []}, {"role": {}}, [{"text": 7}]]


def damaged(value, rng):
    if rng.random() < 0.08:
        return rng.choice(JUNK)
    if isinstance(value, dict):
        return {key: damaged(each, rng) for key, each in value.items()}
    return [damaged(each, rng) for each in value] if isinstance(value, list) else value


def damaged_attribute(any_value, rng):
    ((kind, value),) = any_value.items()
    if rng.random() < 0.1:
        return rng.choice([7, -1, 1e308, True, "", "{", ("a", "b"), str(value)[: rng.randrange(200)]])
    try:
        return int(value) if kind == "intValue" else json.dumps(damaged(json.loads(value), rng))
    except (ValueError, TypeError):
        return str(value)


@pytest.mark.parametrize("path", sorted(CAPTURES.glob("*-polls.json.gz")), ids=lambda path: path.name)
def test_no_value_makes_a_reader_fail(rig, path):
    rng, groups = random.Random(path.name), json.loads(gzip.decompress(path.read_bytes()))["resourceSpans"]
    spans = [span for group in groups for scope in group["scopeSpans"] for span in scope["spans"]]
    with rig.span():
        for span in spans * 3:
            given = [each for each in span.get("attributes", ()) if each.get("value")]
            rig.timed(span["name"], {each["key"]: damaged_attribute(each["value"], rng) for each in given})
        assert decision().observed
