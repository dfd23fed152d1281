import pytest

from tests.released.agent import running_agent
from tests.released.project import Project, restore_postgresql, restore_sqlite


@pytest.fixture
def agent():
    with running_agent() as running:
        yield running


@pytest.fixture(params=["sqlite", "postgresql"])
def project(request, tmp_path, agent):
    """A project whose ledger the released version wrote, once for each database."""
    if request.param == "sqlite":
        return Project(tmp_path, restore_sqlite(tmp_path), agent)
    return Project(tmp_path, restore_postgresql(request.getfixturevalue("postgres_url")), agent)
