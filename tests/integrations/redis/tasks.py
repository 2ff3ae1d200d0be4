"""Short ways to pass work from one rig to another, as between processes."""

from contextlib import contextmanager

from opentelemetry import context, propagate


def client_of(rig):
    return rig.guard._tracker.store.client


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
