import gzip
import json

import pytest

from tests.released.agent import running_agent
from tests.released.project import FIXTURES, Project, restore_postgresql, restore_sqlite
from tests.released.source import COMMITS


@pytest.fixture
def agent():
    with running_agent() as running:
        yield running


@pytest.fixture(params=COMMITS)
def fixture(request):
    """The folder of each release in turn."""
    return FIXTURES / request.param


@pytest.fixture
def expected(fixture):
    """What that release answered. To read it: zless tests/data/released/0.2/expected.json.gz"""
    return json.loads(gzip.decompress((fixture / "expected.json.gz").read_bytes()))


@pytest.fixture
def project(fixture, ledger_url, tmp_path, agent):
    """A project whose ledger that release wrote, once for each database."""
    if "://" in ledger_url:
        return Project(tmp_path, restore_postgresql(ledger_url, fixture), agent)
    return Project(tmp_path, restore_sqlite(tmp_path, fixture), agent)
