"""Journals as crashes, editors and other programs leave them. Nothing may be misread in silence."""

import json
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from otel_loopguard._journal.format import EVENTS, Record
from otel_loopguard._journal.reader import Reader
from tests.journal.lines import line, metrics, objects, run

ONE = line("iteration", tokensUsed=1).encode()
# FUZZ_EXAMPLES=5000 pytest tests/journal/test_reading.py searches for longer.
fuzz = settings(
    derandomize=True,
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", "25")),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def read_records(path):
    reader = Reader()
    with path.open("rb") as file:
        records = [record for _, record in reader.lines(file) if record]
    reader.check_is_journal(path)
    return records, reader.problems()


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbf" + ONE * 2,
        (b"\xef\xbb\xbf" + ONE) * 2,
        ONE.replace(b"\n", b"\r\n") * 2,
        b"\n  " + ONE + b"\n\n" + ONE.strip(),
    ],
    ids=["bom", "joined-boms", "crlf", "blanks"],
)
def test_harmless_forms_are_read_without_a_word(journal, data):
    journal.write_bytes(data)
    assert metrics(journal)["totalTokens"] == 2
    assert run(journal, "status").stderr == ""


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (ONE[:30] + b"\n", "torn"),
        (b"\0" * 500 + b"\n", "torn"),
        (b"[" * 100_000 + b"\n", "not JSON"),
        (b"x" * 3_000_000 + b"\n", "over 1 MiB"),
        (b"[1]\n", "not a JSON object"),
        (b'{"event": []}\n', "is unknown"),
        (b'{"event": "iteration", "loopId": "a", "timestamp": 1767225600}\n', "timestamp must be like"),
        (b'{"event": "iteration", "loopId": "a", "timestamp": "0001-01-01T00:00:00+23:00"}\n', "timestamp must be"),
        (line("iteration", loop_id=None).encode(), "no loopId"),
        (line("iteration", tokensUsed=5, v=2).encode(), "upgrade"),
        (line("iteration", tokensUsed="1,500").encode(), "tokensUsed was ignored"),
        (line("iteration", tokensUsed=-1).encode(), "tokensUsed was ignored"),
        (line("iteration", value=float("nan")).encode(), "value was ignored"),
        (line("iteration", status="OK").encode(), "status was ignored"),
        (line("iteration", workerId="X").encode().replace(b"X", b"\xe9"), "not JSON in UTF-8"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_damage_is_reported_with_its_line_and_costs_no_other_record(journal, damage, complaint):
    journal.write_bytes(ONE + damage + ONE)
    assert metrics(journal)["totalTokens"] == 2
    warnings = run(journal, "status").stderr
    assert "line 2: " in warnings
    assert complaint in warnings


@pytest.mark.parametrize(
    "timestamp",
    ["2026-03-01T12:00:00.5Z", "2026-03-01T13:30:00.500+01:30", "2026-03-01 07:00:00.500000000-0500"],
)
def test_timestamps_in_any_zone(journal, timestamp):
    journal.write_text(line("loop_start", timestamp=timestamp))
    assert metrics(journal)["startedAt"] == "2026-03-01T12:00:00.500Z"


def test_a_timestamp_without_a_zone_is_not_guessed_in_silence(journal):
    journal.write_text(line("loop_start", timestamp="2026-03-01T12:00:00"))
    assert "taken as UTC" in run(journal, "status").stderr


def test_utf_16_is_refused_with_the_cure(journal):
    journal.write_text(ONE.decode(), encoding="utf-16")
    result = run(journal, "status")
    assert result.exit_code == 2
    assert "which is UTF-8" in result.stderr


def test_an_indented_json_array_is_refused(journal):
    journal.write_text(json.dumps([json.loads(ONE)], indent=2))
    result = run(journal, "status")
    assert result.exit_code == 2
    assert "one JSON object a line" in result.stderr


def test_a_cut_at_any_byte_keeps_every_whole_record(rig, journal):
    rig.run_errors([0])
    rig.guard.force_flush()
    data = journal.read_bytes()
    for length in range(len(data)):
        whole = data.count(b"\n", 0, length + 1)
        for rest, more in ((b"", 0), (b"\n" + ONE, 1)):
            journal.write_bytes(data[:length] + rest)
            assert len(read_records(journal)[0]) == whole + more, length


@fuzz
@given(st.binary(max_size=60), st.integers(0, len(ONE)), st.integers(0, 20))
def test_noise_in_one_line_harms_no_other(journal, noise, place, removed):
    before, after = line("loop_start", "before").encode(), line("loop_end", "after").encode()
    damaged = ONE[:place] + noise + ONE[place + removed :] + b"\n"
    journal.write_bytes(before + damaged + after)
    records, problems = read_records(journal)
    ids = [record.loop_id for record in records]
    assert (ids[0], ids[-1]) == ("before", "after")
    assert len(ids) == 3 or problems


_scalars = st.one_of(
    st.sampled_from([None, True, 0, 1, 10**18, 10**400, 1e308, -1e308, 5e-324, "", "a", "b", "\ud800", "\x1b[2J"]),
    st.sampled_from(["stop", "warn", "failed", "abandoned", "0001-01-01T00:00:00Z", "9998-12-31T23:59:59Z"]),
    st.floats(),
    st.text(max_size=8),
)
_values = _scalars | st.lists(_scalars, max_size=2) | st.dictionaries(st.text(max_size=3), _scalars, max_size=2)
_lines = st.builds(
    lambda event, loop_id, fields: json.dumps(json.loads(line(event, loop_id)) | fields) + "\n",
    st.sampled_from(sorted(EVENTS)),
    st.sampled_from("ab"),
    st.dictionaries(st.sampled_from([*Record.__struct_encode_fields__, "metadata"]), _values, max_size=12),
)


@fuzz
@given(st.lists(_lines, max_size=8))
def test_any_value_in_any_field_leaves_every_command_working(journal, lines):
    journal.write_text(line("loop_start") + "".join(lines))
    for command in (["status", "--all"], ["metrics", "a"], ["graph"], ["history"], ["prune", "0", "--dry-run"]):
        result = run(journal, *command)
        assert result.exit_code == 0, result.exception
        assert "\x1b" not in result.output
        objects(journal, *command)
