"""One random scenario gives the same decisions by every path: in memory, with a journal, in Redis, replayed, served.

One kind of loss cannot be known from a recording, and is not drawn here: a lost span inside one of two loops that ran
side by side. Its work goes to the loop around both.
"""

import contextvars
import os
import random
import shutil
from contextlib import ExitStack
from unittest import mock

import pytest
from opentelemetry import baggage, context, propagate
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.trace import use_span

from otel_loopguard import load_policy
from otel_loopguard._commands.replay import player
from tests.journal.lines import objects
from tests.replay.recordings import finished, protobuf, replayed
from tests.serve.scenes import Server
from tests.support.redis_server import RedisServer, begin_another_process
from tests.support.saving import save_after_each_change

POLICY = """
budget = {max_iterations = 12, max_steps = 14, max_tokens = 2500}
loops.named-1.budget.max_tokens = 700
loops.agent-1.mode = "observe"
"""
MOVES = ["iterations"] * 4 + ["steps"] * 4 + ["named", "agent", "plain", "joined", "leave", "leave", "leave"]
needs_redis = pytest.mark.skipif(not shutil.which("redis-server"), reason="the suite `agreement` installs a server")
SEEDS = range(int(os.environ.get("FUZZ_EXAMPLES", "15")))


class CountedIds(IdGenerator):
    """Each path gives a loop the same id."""

    def __init__(self, seed):
        self._spans, self._traces = random.Random(seed), random.Random(f"traces {seed}")

    def generate_span_id(self):
        return self._spans.getrandbits(64)

    def generate_trace_id(self):
        return self._traces.getrandbits(128)


class Scenario:
    """Two requests of nested loops. Some work is wrapped in a span that never ends."""

    def __init__(self, make_rig, policy_file, seed, path, *, reads=False, **options):
        self.rig = make_rig(policy_file, provider_options={"id_generator": CountedIds(seed)}, **options)
        self._choose, self._reads, self._joined_id = random.Random(seed), reads, f"joined-{seed}-{path}"
        self._lost = []
        for _ in range(2):
            with self.rig.span() as self._root, ExitStack() as cleanup:
                self._levels = []
                cleanup.callback(lambda: [level.close() for level in reversed(self._levels)])
                for _ in range(12):
                    self._move(self._choose.choice(MOVES))
        assert self.rig.guard.force_flush()

    def announced(self):
        """For each loop, its warnings and stops in order."""
        by_loop = {}
        for each in self.rig.decisions:
            by_loop.setdefault(self.key(each.loop_id), []).append((each.action, each.reason, each.message))
        return by_loop

    def key(self, loop_id):
        return "joined" if loop_id == self._joined_id else loop_id

    def _move(self, move):
        choose, rig = self._choose, self.rig
        if move == "iterations":
            error, gain = choose.choice([3, 9, 40]), choose.choice([1, 1, 0.5, 0, 1.5])
            for number in range(choose.randint(1, 7)):
                self._work(lambda number=number: rig.iteration(error * gain**number))
        elif move == "steps":
            is_stuck, topic = choose.random() < 0.6, choose.randrange(1000)
            for number in range(choose.randint(1, 6)):
                self._work(lambda query=topic + number * (not is_stuck): self._step(query))
        elif move == "leave":
            self._levels and self._levels.pop().close()
        else:
            name = f"{move}-{choose.randrange(3)}"
            opener = {"named": rig.named, "agent": rig.agent, "plain": rig.span}.get(move)
            self._levels.append(ExitStack())
            self._levels[-1].enter_context(opener(name) if opener else rig.named("chat", id=self._joined_id))

    def _work(self, work):
        if self._choose.random() < 0.15:
            self._lost.append(self.rig.tracer.start_span("lost"))
            with use_span(self._lost[-1]):
                work()
        else:
            work()
        if self._reads:
            self.rig.guard.decision()
            contextvars.Context().run(self.rig.guard.should_stop, self._root.get_span_context().trace_id)

    def _step(self, query):
        reply = '[{"role": "assistant", "parts": [{"type": "text", "content": "Next."}]}]'
        counts = {"gen_ai.usage.input_tokens": 140, "gen_ai.usage.output_tokens": 10}
        chat = {"gen_ai.operation.name": "chat", "gen_ai.output.messages": reply, **counts}
        call = {"gen_ai.tool.call.arguments": f'{{"q": {query}}}', "gen_ai.tool.call.result": f"page {query}"}
        for attributes in (chat, {"gen_ai.tool.name": "search", **call}):
            self.rig.tracer.start_span("call", attributes=attributes).end()


@pytest.fixture
def policy_file(tmp_path):
    (path := tmp_path / "policy.toml").write_text(POLICY)
    return path


def replayed_loops(spans, policy_file):
    """In the policy's own modes. A replay otherwise only observes."""
    with mock.patch.object(player, "_observing", lambda policy: policy):
        return [loop for trace in replayed(protobuf(spans), "--policy", policy_file) for loop in trace["loops"]]


def announced_in(loops, scenario):
    by_loop = {}
    for loop in loops:
        for event in loop["timeline"]:
            if event["event"] == "decision" and event["action"] != "continue":
                verdict = event["action"], event["reason"], event["message"]
                by_loop.setdefault(scenario.key(loop["loop_id"]), []).append(verdict)
    return by_loop


def around(loop, by_id):
    """A question about a loop also gives the enforced stop of one around it."""
    return [loop, *(around(by_id[loop["outer_loop_id"]], by_id) if loop["outer_loop_id"] in by_id else ())]


def assert_serve_agrees(loops, spans, policy_file):
    """In one export. While a loop's own span is still to come, `serve` can only guess what is inside it."""
    with Server.running:
        server = Server(load_policy(policy_file))
        server.send(spans)
        server.send(spans)
        by_id = {loop["loop_id"]: loop for loop in loops}
        for served in map(server.ask, by_id):
            loop = by_id[served["loop_id"]]  # a trace's id gives its gravest loop
            assert served["totals"] | {"seconds": 0} == loop["totals"] | {"seconds": 0}
            if loop["action"] == "stop":
                assert served["action"] == "stop"
                assert served["reason"] in {each["reason"] for each in around(loop, by_id)}
            else:
                assert served["action"] in {each["action"] for each in around(loop, by_id)}, (served, loop)


def assert_journal_agrees(journal, writer, plain, policy_file):
    """In the journal of one scenario, each loop has the totals of its last decision in the other."""
    spans = finished(plain.rig)
    used = sum(span.attributes.get(f"gen_ai.usage.{kind}_tokens", 0) for span in spans for kind in ("input", "output"))
    assert objects(journal, "report")[0]["tokens"] == used
    recorded = {writer.key(loop["loopId"]): loop for loop in objects(journal, "status", "--all")}
    decided = {plain.key(loop["loop_id"]): loop["totals"] for loop in replayed_loops(spans, policy_file)}
    assert recorded.keys() == decided.keys()
    for loop_id, totals in decided.items():
        loop = recorded[loop_id]
        assert loop["totalTokens"] == totals["input_tokens"] + totals["output_tokens"]
        assert (0 if loop["countsSteps"] else loop["totalIterations"]) == totals["iterations"]


@pytest.mark.parametrize("seed", SEEDS)
def test_reads_a_journal_replay_and_serve_change_no_decision(make_rig, policy_file, tmp_path, seed):
    plain = Scenario(make_rig, policy_file, seed, "plain")
    expected, spans = plain.announced(), finished(plain.rig)
    assert expected
    read = Scenario(make_rig, policy_file, seed, "journal", reads=True, journal=tmp_path / "journal.jsonl")
    assert read.announced() == expected

    loops = replayed_loops(spans, policy_file)
    assert announced_in(loops, plain) == expected
    assert_journal_agrees(tmp_path / "journal.jsonl", read, plain, policy_file)
    assert_serve_agrees(loops, spans, policy_file)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_replay_decides_as_a_guard_that_observes(make_rig, policy_file, monkeypatch, seed):
    with monkeypatch.context() as observing:
        observing.setenv("LOOPGUARD_MODE", "observe")
        save_after_each_change(observing)
        live = Scenario(make_rig, policy_file, seed, "observed")
    traces = replayed(protobuf(finished(live.rig)), "--policy", policy_file)
    assert announced_in([loop for trace in traces for loop in trace["loops"]], live) == live.announced()


@pytest.mark.parametrize("seed", SEEDS)
def test_replay_and_serve_agree_whichever_spans_under_the_root_are_lost(make_rig, policy_file, seed):
    choose = random.Random(seed)
    spans = finished(Scenario(make_rig, policy_file, seed, "lossy").rig)
    spans = [span for span in spans if span.parent is None or choose.random() < 0.8]
    assert_serve_agrees(replayed_loops(spans, policy_file), spans, policy_file)


@needs_redis
@pytest.mark.parametrize("seed", SEEDS)
def test_redis_changes_no_decision(make_rig, policy_file, tmp_path, seed):
    plain = Scenario(make_rig, policy_file, seed, "memory")
    journal = tmp_path / "journal.jsonl"
    with RedisServer(tmp_path) as server:
        shared = Scenario(
            make_rig, policy_file, seed, "redis", reads=True, redis_url=server.patient_url, journal=journal
        )
        shared.rig.provider.shutdown()
    assert shared.announced() == plain.announced()
    assert_journal_agrees(journal, shared, plain, policy_file)


class Dealt(Scenario):
    """A coordinator opens named loops, or one loop with an id, and it or a worker does each piece of work."""

    def __init__(self, coordinator, worker, seed, loop_id):
        self._rigs, self._choose, self.answers = (coordinator, worker), random.Random(seed), []
        moves = ["iterations", "steps", "plain", "leave", *([] if loop_id else ["named"])]
        token = context.attach(baggage.set_baggage("loopguard.id", loop_id) if loop_id else context.Context())
        with coordinator.span(), ExitStack() as cleanup:
            self.rig, self._levels = coordinator, []
            cleanup.callback(lambda: [level.close() for level in reversed(self._levels)])
            for _ in range(16):
                self._move(self._choose.choice(moves))
                self._ask()
        context.detach(token)

    def _move(self, move):
        if move != "iterations":
            return super()._move(move)
        error, gain = self._choose.choice([3, 9, 40]), self._choose.choice([1, 1, 0.5, 0, 1.5])
        for number in range(self._choose.randint(1, 7)):
            attributes = {"loopguard.error_signal": error * gain**number}
            self._work(lambda attributes=attributes: self.rig.tracer.start_span("attempt", attributes=attributes).end())
        return None

    def _work(self, work):
        self._ask()
        coordinator, self.rig = self.rig, self._choose.choice(self._rigs)
        propagate.inject(headers := {})
        with self.rig.span("task", context=None if self.rig is coordinator else propagate.extract(headers)):
            work()
        assert self.rig.guard.force_flush()
        self.rig = coordinator

    def _ask(self):
        decision = self.rig.guard.decision()
        totals = decision.totals
        self.answers.append((decision.should_stop, decision.message, totals.iterations, totals.steps, totals.tokens))


@needs_redis
@pytest.mark.parametrize("seed", SEEDS)
def test_two_redis_processes_decide_as_one_process_does(make_rig, policy_file, tmp_path, monkeypatch, seed):
    def played(path, **options):
        announced, rigs = [], []
        for _ in range(1 + bool(options)):
            begin_another_process(monkeypatch)
            rigs.append(make_rig(policy_file, on_decision=announced.append, **options))
        answers = Dealt(rigs[0], rigs[-1], seed, path if seed % 3 == 0 else None).answers
        for rig in rigs:
            rig.provider.shutdown()
        return answers, [(each.action, each.message, each.totals.iterations, each.totals.steps) for each in announced]

    with RedisServer(tmp_path) as server:
        assert played("redis", redis_url=server.patient_url) == played("memory")


@pytest.mark.parametrize("seed", SEEDS)
def test_saving_and_loading_after_every_fact_changes_no_decision(make_rig, policy_file, monkeypatch, seed):
    expected = Scenario(make_rig, policy_file, seed, "kept").announced()
    saved = save_after_each_change(monkeypatch)
    assert Scenario(make_rig, policy_file, seed, "saved", reads=True).announced() == expected
    assert saved
    assert not any(b"page " in value or b"Next." in value for value in saved)
