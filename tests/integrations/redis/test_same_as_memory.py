"""Whatever one process does, Redis changes none of its answers, and another process gets the same from outside."""

import random
from contextlib import ExitStack, contextmanager

import pytest
from opentelemetry import context

from otel_loopguard import Budget, Policy
from tests.support.rig import trace_id

POLICY = Policy(budget=Budget(max_iterations=8, max_steps=12, max_tokens=2000))
ACTIONS = ["iteration"] * 8 + ["step"] * 6 + ["named", "agent", "plain", "joined", "leave", "leave", "leave"]


@contextmanager
def outside():
    token = context.attach(context.Context())
    yield
    context.detach(token)


def summary(decision):
    totals = decision.totals
    return decision.should_stop, decision.reason, decision.loop_name, decision.state, totals.iterations, totals.tokens


def play(rig, outsider, seed):
    """The answers after each of a run of random actions, from inside and from outside."""
    choose, answers, levels = random.Random(seed), [], []
    with rig.span() as root, ExitStack() as cleanup:
        cleanup.callback(lambda: [level.close() for level in reversed(levels)])
        for number in range(40):
            action = choose.choice(ACTIONS + ["stop", "reset"] * (seed % 2 and number % 5 == 4))
            if action == "iteration":
                rig.iteration(choose.choice([0, *[3, 5, 5, 9] * 4]))
            elif action == "step":
                with rig.span("chat", {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 150}):
                    pass
            elif action in ("stop", "reset"):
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


@pytest.mark.parametrize("seed", [*range(20), 101, 109])
def test_random_runs(make_rig, make_process, seed):
    in_memory = make_rig(POLICY)
    expected = play(in_memory, in_memory, seed)
    assert play(make_process(POLICY), make_process(), seed) == expected
