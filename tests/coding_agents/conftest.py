import pytest

from tests.coding_agents.home import Home


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path)
