"""Short ways to pass work from one rig to another, as between processes."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from opentelemetry import context, propagate

AGENTS = Path(__file__).with_name("agents.py")


def store_of(rig):
    return rig.guard._core.store


def headers():
    propagate.inject(carrier := {})
    return carrier


@contextmanager
def task(worker, carrier):
    """What a worker does with a message: it takes the context from the headers, and publishes before it replies."""
    token = context.attach(propagate.extract(carrier, context.Context()))
    try:
        yield worker
    finally:
        context.detach(token)
        assert worker.guard.force_flush()


def hand_out(worker, error=None, **more):
    with task(worker, headers()):
        worker.iteration(error, **more)


def verdicts(*rigs):
    return [(each.action, each.reason) for rig in rigs for each in rig.decisions]


def in_parallel(redis_server, *arguments):
    """Run a function of agents.py in four real processes. They start together, and end when all have flushed."""
    environment = {**os.environ, "LOOPGUARD_REDIS_URL": redis_server.patient_url}
    options = {"env": environment, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with ExitStack() as stack:
        agents = [
            stack.enter_context(subprocess.Popen([sys.executable, AGENTS, *arguments], **options)) for _ in range(4)
        ]
        for expected in ("ready\n", "True\n"):
            assert [each.stdout.readline() for each in agents] == [expected] * 4
            for each in agents:
                each.stdin.write("\n")
        return [json.loads(each.stdout.readline()) for each in agents]
