import sys

import pytest

from otel_loopguard._sources.open_spans import SpanTable
from otel_loopguard._stores.memory import MemoryStore
from tests.support.redis_server import redis_server  # noqa: F401


@pytest.fixture(autouse=True)
def _no_faults_on_the_io_thread(caplog):
    yield
    assert not [each.message for each in caplog.get_records("call") if "A fault" in each.getMessage()]


@pytest.fixture
def make_process(make_rig, redis_server, monkeypatch):  # noqa: F811
    """A rig that shares nothing with the others but the server, as if it were in a process of its own.

    The module functions and `loop()` use the one that was made last. Unless `is_hasty`, it waits for the server for as
    long as a loaded machine may need.
    """

    def make(policy=None, *, is_hasty=False, url=None, **options):
        modules = [module for name, module in sys.modules.items() if name.startswith("otel_loopguard.")]
        for name, own in {"process_store": MemoryStore(), "process_spans": SpanTable()}.items():
            for module in modules:
                if name in vars(module):
                    monkeypatch.setattr(module, name, own)
        deadline = "" if is_hasty else "?socket_timeout=20"
        return make_rig(policy, redis_url=(url or redis_server.url) + deadline, **options)

    return make
