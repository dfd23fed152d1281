import pytest

from tests.client.support import Server


@pytest.fixture
def server():
    return Server()
