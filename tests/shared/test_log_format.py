"""Processes agree only if a checkpoint says all that its entries did, and the stored format holds still."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from otel_loopguard._engine.convergence import Score, Trajectory
from otel_loopguard._engine.guard import Guard
from otel_loopguard._engine.line_fit import LineFit
from otel_loopguard._stores.redis import snapshot
from otel_loopguard._stores.redis.entries import WHOLE, Entry, decode, encode, entry_id, policy_from, redis_key, to_json
from otel_loopguard._stores.redis.ledger import WINDOW, Ledger

RULES = '{"max_iterations":null,"patience":40}'
OPEN = Entry("open", "open", 0, "writer", data=["joined", "work", RULES, None, 1, None, False])
ERRORS = st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=5).map(lambda cycle: (cycle * 200)[:200])


def iterations(errors):
    return [
        Entry("iteration", str(number), number, "writer", data=[error * 0.98**number, False, None, None])
        for number, error in enumerate(errors, 1)
    ]


def decision_of(ledger):
    return ledger.fold.loops[WHOLE].guard.decision(None, "", None, ())


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(ERRORS, st.integers(0, 199), st.randoms(use_true_random=True))
def test_late_entries_and_checkpoints_give_the_engines_own_verdict(errors, checkpoint_at, random):
    entries = iterations(errors)
    guard = Guard(policy_from(RULES), 0, print)
    for entry in entries:
        guard.add_iteration(Score(*entry.data), entry.time_ns)
    ledger = Ledger()
    for index, entry in enumerate(sorted([OPEN, *entries], key=lambda each: each.time_ns + random.randrange(WINDOW))):
        ledger.add(decode(encode(entry).encode()))
        if index == checkpoint_at:
            ledger = Ledger.load(json.loads(to_json(ledger.dump())))
        assert len(ledger.window) < 2 * WINDOW
    assert decision_of(ledger) == guard.decision(None, "", None, ())


def test_a_checkpoint_covers_every_field_of_a_trajectory():
    derived = {"_settings", "_fast_level", "_short_cut_floor"}
    assert {*snapshot._TRAJECTORY.values(), *snapshot._FITS.values(), "state"} == {*Trajectory.__slots__} - derived
    assert {*snapshot._FIT.values()} == {*LineFit.__slots__}


def test_version_1_is_still_written_and_read_the_same():
    assert redis_key("loopguard", 255) == "loopguard:v1:{trace:000000000000000000000000000000ff}"
    assert redis_key("team", "a {b}") == "team:v1:{id:a%20%7Bb%7D}"
    assert entry_id("iteration", None, 1, 2) == "a3bca95f0cf1e692"
    ledger = Ledger()
    for line in (
        b'["open","a",1,"w","",["joined","work","{\\"max_tokens\\":100,\\"newer_setting\\":1}",null,3,null,false]]',
        b'["iteration","b",2,"w","",[4.0,false,null,"commit"]]',
        b'["newer_kind","c",3,"w",""]',
        b'["usage","d",4,"w","",[1,0,90,10,0,0.5]]',
    ):
        assert encode(decode(line)).encode() == line
        ledger.add(decode(line))
    decision = decision_of(ledger)
    assert (decision.reason, decision.best_output_ref, decision.totals.cost_usd) == ("max_tokens", "commit", 0.5)
