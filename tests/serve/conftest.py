import pytest

from tests.serve.scenes import Server


@pytest.fixture(autouse=True)
def end_servers():
    with Server.running:
        yield


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "journal.jsonl"
