import pytest

from tests.support.redis_server import begin_another_process, redis_server  # noqa: F401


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
        begin_another_process(monkeypatch)
        deadline = "" if is_hasty else "?socket_timeout=20"
        return make_rig(policy, redis_url=(url or redis_server.url) + deadline, **options)

    return make
