"""However a trace's spans are ordered, batched and repeated, the verdict is that of `loopguard replay`."""

import os
import random
from collections import Counter

import pytest

from otel_loopguard import Budget, Policy
from tests.replay.recordings import protobuf, replayed
from tests.serve.scenes import AGENT, Scene, Server, lines_of

POLICY = Policy(budget=Budget(max_iterations=9, max_tokens=2500), loops={"short": Policy(budget=Budget(max_steps=3))})
POLICY_FILE = "[budget]\nmax_iterations = 9\nmax_tokens = 2500\n[loops.short.budget]\nmax_steps = 3\n"
SEEDS = range(int(os.environ.get("FUZZ_EXAMPLES", "40")))
COMPARED = ("action", "reason", "message", "evidence", "totals", "state", "best_value")


def add_steps(scene, chance):
    is_stuck, is_wrapped = chance.random() < 0.4, chance.random() < 0.4
    for step in range(chance.randint(1, 7)):
        for call in (scene.chat, lambda step=step: scene.tool("same" if is_stuck else step)):
            if is_wrapped:
                with scene.span():
                    call()
            else:
                call()


def add_iterations(scene, chance, depth):
    value, factors = 64.0, chance.choice([(0.5,), (1.0,), (2.0,), (0.3, 3.0), (0.0, 0.5, 0.7)])
    marks = chance.choice([{}, {}, {"target": 9}, {"name": "early"}])
    shape = chance.choice(["bare", "wrapped", "filled"])
    for _ in range(chance.randint(1, 7)):
        value *= chance.choice(factors)
        if shape == "wrapped":
            with scene.span():
                scene.chat()
                scene.errors(value, **marks)
        else:
            with scene.span(error_signal=value, **marks):
                if shape == "filled":
                    add_part(scene, chance, depth + 1) if chance.random() < 0.2 else scene.chat()
                    scene.leaf()


def add_part(scene, chance, depth, **marks):
    is_agent = depth > 2 or chance.random() < 0.4
    choices = [{}, {"name": "short"}, {"name": "long", "target": 5}, {"target": 20}, {"turn": "second"}]
    with scene.span(AGENT if is_agent and chance.random() < 0.8 else None, **chance.choice(choices), **marks):
        if depth < 2 and chance.random() < 0.3:
            for _ in range(2):
                add_part(scene, chance, depth + 1)
        elif is_agent:
            add_steps(scene, chance)
        else:
            add_iterations(scene, chance, depth)


def recording(chance):
    """One trace, or several that a `loopguard.id` joins."""
    if chance.random() < 0.8:
        scene = Scene()
        add_part(scene, chance, 0)
        return scene.spans
    spans = []
    for trace_id in (1, 2, 3):
        scene = Scene(trace_id, *(span.end_ns for span in spans[-1:]))
        add_part(scene, chance, 1, id="job")
        spans += scene.spans
    return spans


def losing_some(spans, chance):
    share = chance.choice([0, 0, 0.1, 0.3])
    return [span for span in spans if chance.random() >= share] or spans


def deliveries(spans, chance):
    spans = spans + chance.sample(spans, chance.randint(0, len(spans) // 2)) if chance.random() < 0.7 else list(spans)
    style = chance.choice(["in order", "nearly", "shuffled", "backwards"])
    lateness = {"in order": 0, "nearly": 6e7, "shuffled": 1e12, "backwards": 0}[style]
    spans.sort(key=lambda span: span.end_ns + int(chance.random() * lateness), reverse=style == "backwards")
    largest = chance.choice([1, 3, 20])
    while spans:
        size = chance.randint(1, largest)
        yield spans[:size]
        del spans[:size]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_last_verdict_is_that_of_replay_and_each_iteration_is_told_once(seed, journal):
    chance, server, at_once = random.Random(seed), Server(POLICY, journal=journal), Server(POLICY)
    spans = losing_some(recording(chance), chance)
    for batch in deliveries(spans, chance):
        server.send(batch)
    at_once.send(spans)
    (policy := journal.with_name("policy.toml")).write_text(POLICY_FILE)
    loops = {
        each["loop_id"]: each for trace in replayed(protobuf(spans), "--policy", policy) for each in trace["loops"]
    }

    for key in {span.trace_id for span in spans} | ({"job"} & loops.keys()):
        given = server.ask(key)
        assert given == at_once.ask(key)
        if given["loop_id"] in loops:
            wanted = around = loops[given["loop_id"]]
            while around["action"] != "stop" and around["outer_loop_id"]:
                around = loops[around["outer_loop_id"]]
            wanted |= {key: around[key] for key in COMPARED[:4]} if around["action"] == "stop" else {}
            assert [given[key] for key in COMPARED] == [wanted[key] for key in COMPARED]

    lines = lines_of(journal)
    told = Counter(line["timestamp"] for line in lines if line["event"] == "iteration")
    assert list(told.values()) == [1] * sum("loopguard.error_signal" in span.attributes for span in spans)
    last = {line["loopId"]: line["event"] for line in lines if line["event"] in ("loop_start", "loop_end")}
    assert Counter(last.values())["loop_start"] <= sum(each["ending"] != "completed" for each in loops.values())


@pytest.mark.parametrize("seed", SEEDS)
def test_the_verdict_at_any_moment_depends_only_on_which_spans_have_come(seed):
    chance, server, so_far = random.Random(-seed), Server(POLICY), []
    for batch in deliveries(losing_some(recording(chance), chance), chance):
        server.send(batch)
        so_far += batch
        if chance.random() < 0.2:
            at_once = Server(POLICY)
            at_once.send(so_far)
            for key in (1, 2, "job"):
                assert server.ask(key) == at_once.ask(key)
