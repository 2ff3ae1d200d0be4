"""Processes agree only if a checkpoint says all that its entries did, and the stored format holds still."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from otel_loopguard import Budget, Convergence, Policy
from otel_loopguard._engine.convergence import Score
from otel_loopguard._engine.state import LoopState
from otel_loopguard._stores.redis.connection import Connection
from otel_loopguard._stores.redis.entries import Entry, decode_settings, encode_settings, entry_id, log_name, to_json
from otel_loopguard._stores.redis.log import WINDOW, LoopLog

SETTINGS = '{"max_iterations":null,"patience":40}'
OPEN = Entry("open", "open", 0, "writer", data=["joined", "work", SETTINGS, None, 1, None, False])
ERRORS = st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=5).map(lambda cycle: (cycle * 200)[:200])


def iterations(errors):
    return [
        Entry("iteration", str(number), number, "writer", data=[error * 0.98**number, False, None, None])
        for number, error in enumerate(errors, 1)
    ]


def decode(line):
    return Entry.from_row(json.loads(line))


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(ERRORS, st.integers(0, 199), st.randoms(use_true_random=True))
def test_late_entries_and_checkpoints_give_the_engines_own_verdict(errors, checkpoint_at, random):
    entries = iterations(errors)
    state = LoopState(decode_settings(SETTINGS), 0)
    for entry in entries:
        state.add_iteration(Score(*entry.data), entry.time_ns)
    log = LoopLog("job")
    for index, entry in enumerate(sorted([OPEN, *entries], key=lambda each: each.time_ns + random.randrange(WINDOW))):
        log.add(decode(entry.encode()))
        if index == checkpoint_at:
            log = LoopLog.from_checkpoint("job", json.loads(to_json(log.to_checkpoint())))
        assert len(log.window) < 2 * WINDOW
    assert log.logged.tree.root.state.decision() == state.decision()


def test_settings_are_stored_against_the_defaults_of_version_1():
    policy = Policy(budget=Budget(max_iterations=50, max_steps=None), convergence=Convergence(patience=None))
    stored = json.loads(encode_settings(policy))
    assert ("max_iterations" in stored, stored["max_steps"], stored["patience"]) == (False, None, 10**15)
    read = decode_settings(encode_settings(policy))
    assert (read.budget, read.convergence) == (policy.budget, policy.convergence)
    read = decode_settings("{}")
    assert (read.mode, read.budget.max_steps, read.convergence.patience) == ("enforce", 500, 5)


def test_version_1_is_still_written_and_read_the_same():
    key = Connection("redis://127.0.0.1").key
    assert key(log_name(255)) == "loopguard:v1:{trace:000000000000000000000000000000ff}"
    assert key(log_name("a {b}")) == "loopguard:v1:{id:a%20%7Bb%7D}"
    assert entry_id("iteration", None, 1, 2) == "a3bca95f0cf1e692"
    log = LoopLog("job")
    for line in (
        '["open","a",1,"w","",["joined","work","{\\"max_tokens\\":100,\\"newer_setting\\":1}",null,3,null,false]]',
        '["iteration","b",2,"w","",[4.0,false,null,"commit"]]',
        '["newer_kind","c",3,"w",""]',
        '["usage","d",4,"w","",[1,0,90,10,0,0.5]]',
    ):
        assert decode(line).encode() == line
        log.add(decode(line))
    decision = log.logged.tree.root.decision()
    assert (decision.reason, decision.best_output_ref, decision.totals.cost_usd) == ("max_tokens", "commit", 0.5)
