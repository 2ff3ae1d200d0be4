"""Whatever one process does, Redis changes none of its answers, and another process gets the same from outside."""

import random
import time
from contextlib import ExitStack, contextmanager

import pytest
from opentelemetry import context

from otel_loopguard import Budget, Policy
from tests.support.rig import trace_id

POLICY = Policy(budget=Budget(max_iterations=8, max_steps=12, max_tokens=2000))
CHAT = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 150}
ACTIONS = (
    ["iteration"] * 8 + ["step"] * 6 + ["tool"] * 3 + ["named", "agent", "plain", "joined", "leave", "leave", "leave"]
)


@contextmanager
def outside():
    token = context.attach(context.Context())
    yield
    context.detach(token)


def summary(decision):
    totals = decision.totals
    return decision.should_stop, decision.reason, decision.loop_name, decision.state, totals.iterations, totals.tokens


def play(rig, outsider, seed, length):
    """The answers after each of a run of random actions, from inside and from outside."""
    choose, answers, levels = random.Random(seed), [], []
    with rig.span() as root, ExitStack() as cleanup:
        cleanup.callback(lambda: [level.close() for level in reversed(levels)])
        for number in range(length):
            action = choose.choice(ACTIONS + ["stop", "reset", "resume", "grant"] * (seed % 2 and number % 3 == 2))
            if action == "iteration":
                rig.iteration(choose.choice([0, *[3, 5, 5, 9] * 4]))
            elif action == "step":
                with rig.span("chat", CHAT):
                    pass
            elif action == "tool":
                rig.clock = time.time_ns()
                rig.tool("search", {}, "nothing", seconds=0)
            elif action == "grant":
                rig.guard.resume(trace_id(root), extra_steps=5, extra_iterations=3, extra_tokens=900)
            elif action in ("stop", "reset", "resume"):
                getattr(rig.guard, action)(trace_id(root))
            elif action == "leave":
                levels and levels.pop().close()
            else:
                levels.append(ExitStack())
                levels[-1].enter_context(open_span(rig, action, f"{action}-{seed}-{number}"))
            inside = rig.guard.decision()
            assert rig.guard.should_stop() == inside.should_stop
            assert rig.guard.force_flush()
            with outside():
                answers.append((number, action, summary(inside), outsider.guard.should_stop(trace_id(root))))
            if inside.should_stop and levels:
                levels.pop().close()
    return answers


def open_span(rig, kind, name):
    if kind in ("named", "joined"):
        return rig.named(name, **({"id": name} if kind == "joined" else {}))
    return rig.agent(name) if kind == "agent" else rig.span(name)


@pytest.mark.parametrize(
    ("seed", "length"), [*((seed, 40) for seed in range(12)), *((seed, 200) for seed in (100, 101))]
)
def test_random_runs(make_rig, make_process, seed, length):
    in_memory = make_rig(POLICY)
    expected = play(in_memory, in_memory, seed, length)
    assert play(make_process(POLICY), make_process(), seed, length) == expected


@pytest.mark.parametrize("has_worked", [False, True])
def test_an_agent_has_a_stop_of_its_own_only_if_it_had_worked_by_then(make_rig, make_process, has_worked):
    """Otherwise the guard did not know of it, and the trace's stop stands for it."""

    def announced(rig):
        with rig.span() as root:
            rig.iteration(5)
            with rig.agent("helper") as agent:
                if has_worked:
                    rig.tracer.start_span("chat", attributes=CHAT).end()
                rig.guard.stop(trace_id(root))
                (call := rig.tracer.start_span("chat", attributes=CHAT)).end()
                stop = rig.guard.decision()
        assert (stop.reason, stop.totals.seconds) == ("manual", (call.end_time - agent.start_time) / 1e9)
        assert rig.guard.force_flush()
        return sorted((each.loop_name or "", each.reason) for each in rig.decisions)

    expected = [("", "manual"), ("helper", "manual")][: 1 + has_worked]
    assert announced(make_rig()) == announced(make_process()) == expected
