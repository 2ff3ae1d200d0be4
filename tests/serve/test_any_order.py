"""However a trace's spans are ordered, batched and repeated, each counts once, and a stop holds."""

import os
import random
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace

import pytest

from otel_loopguard import Budget, Policy, Quota
from tests.serve.scenes import AGENT, Scene, Server, lines_of
from tests.support.saving import save_after_each_change

POLICY = Policy(budget=Budget(max_iterations=9, max_tokens=2500), loops={"short": Policy(budget=Budget(max_steps=3))})
SEEDS = range(int(os.environ.get("FUZZ_EXAMPLES", "40")))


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
def test_each_call_and_iteration_counts_once_and_no_stop_is_taken_back(seed, journal):
    chance, server = random.Random(seed), Server(replace(POLICY, quotas=[Quota(max_tokens=10**6)]), journal=journal)
    spans = losing_some(recording(chance), chance)
    for batch in deliveries(spans, chance):
        server.send(batch)
    tokens = 100 * sum(span.values.get("gen_ai.operation.name") == "chat" for span in spans)
    assert sum(row["used"] for row in server.http.get("/v1/quotas").json()["quotas"]) == tokens

    lines = lines_of(journal)
    told = Counter(line["timestamp"] for line in lines if line["event"] == "iteration")
    assert list(told.values()) == [1] * sum("loopguard.error_signal" in span.attributes for span in spans)
    stopped = set()
    for line in (line for line in lines if line["event"] == "decision"):
        assert line["decision"] == "stop" or line["loopId"] not in stopped
        stopped |= {line["loopId"]} if line["decision"] == "stop" else set()


@pytest.mark.parametrize("seed", SEEDS)
def test_the_traces_budget_holds_however_its_work_is_divided_among_loops(seed):
    chance, scene = random.Random(seed), Scene()
    with scene.span():
        scene.chat()
        add_part(scene, chance, 0)
    tokens = 100 * sum(span.values.get("gen_ai.operation.name") == "chat" for span in scene.spans)
    server = Server(Policy(budget=Budget(max_tokens=tokens)))
    for batch in deliveries(scene.spans, chance):
        server.send(batch)
    assert server.ask()["should_stop"]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_quota_gets_every_call_whichever_span_around_has_its_key(seed, monkeypatch):
    if seed % 4 == 0:
        save_after_each_change(monkeypatch)
    chance, scene, per = random.Random(seed), Scene(), ("user.id", "tenant")[seed % 2]
    expected = {}
    with scene.span(chance.choice([None, AGENT])):
        for user in ["ann", "bob"][: chance.randint(1, 2)]:
            with scene.span({per: user, **chance.choice([{}, AGENT])}), ExitStack() as between:
                for _ in range(chance.randint(0, 2)):
                    between.enter_context(scene.span(chance.choice([None, AGENT]), is_remote=chance.random() < 0.2))
                add_steps(scene, chance)
            calls = sum(span.values.get("gen_ai.operation.name") == "chat" for span in scene.spans)
            expected[user] = 100 * calls - sum(expected.values())
    server = Server(Policy(quotas=[Quota(per=per, max_tokens=10**6)]))
    for batch in deliveries(scene.spans, chance):
        server.send(batch)
    assert {row["key"]: row["used"] for row in server.http.get("/v1/quotas").json()["quotas"]} == expected
