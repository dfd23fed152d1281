import uuid

import pytest


@pytest.fixture
def task():
    """A task id that no other test has used, for tests that share a sidecar."""
    return uuid.uuid4().hex
