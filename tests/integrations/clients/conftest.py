import pytest

from tests.integrations.clients.provider import Provider


@pytest.fixture(scope="session")
def _provider():
    with Provider() as server:
        yield server
        server.shutdown()


@pytest.fixture
def provider(_provider):
    _provider.clear()
    return _provider
