import pytest

from tests.cli.project import Project


@pytest.fixture
def project(tmp_path):
    """On the default ledger."""
    with Project(tmp_path) as made:
        yield made


@pytest.fixture
def either(tmp_path, ledger_url):
    """On each database in turn."""
    with Project(tmp_path, RECEIVER_LEDGER=ledger_url) as made:
        yield made
