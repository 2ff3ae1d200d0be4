import logging
import os
import signal
import sys

import pytest

from otel_loopguard._outputs import decision_spans
from otel_loopguard._sources import catalogue
from tests.support.isolation import leaving_nothing_behind
from tests.support.rig import Rig

# A shell starts a background job with Ctrl-C ignored, and the programs that tests interrupt would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems():
    # Hypothesis draws on the constants of the modules imported so far, so its examples would depend on test order.
    if (providers := sys.modules.get("hypothesis.internal.conjecture.providers")) and "FUZZ_EXAMPLES" not in os.environ:
        providers.is_local_module_file = lambda path: False


@pytest.fixture(scope="session", autouse=True)
def _nothing_comes_late():
    """On a busy machine a decision's span, or the first call's price, would come after the test has looked for it."""
    decision_spans._HOOK_WAIT_SECONDS = decision_spans._FLUSH_WAIT_SECONDS = 30
    catalogue.load()


@pytest.fixture(autouse=True)
def _alone_in_the_process():
    with leaving_nothing_behind():
        yield


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch, tmp_path_factory):
    for name in list(os.environ):
        if name.startswith(("LOOPGUARD_", "OTEL_", "LANGFUSE_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("LOOPGUARD_RAISE_FAULTS", "1")
    # Commands would otherwise read the journal of the developer's own coding agents.
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))


@pytest.fixture(autouse=True)
def _no_swallowed_faults(caplog):
    """Newer SDKs catch what a processor raises, and only log it."""
    yield
    swallowed = [
        record
        for record in caplog.get_records("call")
        if record.name == "opentelemetry.sdk.trace" and record.levelno >= logging.ERROR
    ]
    assert not swallowed


@pytest.fixture
def make_rig():
    rigs = []

    def make(policy=None, **options):
        rigs.append(Rig(policy, **options))
        return rigs[-1]

    yield make
    for each in rigs:
        each.provider.shutdown()


@pytest.fixture
def rig(make_rig):
    return make_rig()


@pytest.fixture
def contained_faults(monkeypatch):
    """Faults are logged and counted, as in production. Ask for this before the rig."""
    monkeypatch.delenv("LOOPGUARD_RAISE_FAULTS")
