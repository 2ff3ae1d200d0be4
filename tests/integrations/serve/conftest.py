import pytest

from tests.integrations.serve.replica import Replica
from tests.serve.conftest import end_servers  # noqa: F401
from tests.support.redis_server import redis_server  # noqa: F401


@pytest.fixture
def start():
    replicas = []

    def start(*options, **more):
        replicas.append(Replica(*options, **more))
        return replicas[-1]

    yield start
    logs = [each.close() for each in replicas]
    assert not any("Traceback" in each or "fault" in each for each in logs), logs
