import pytest

from receiver import Receiver
from tests.results.example_agent import ExampleAgent


@pytest.fixture
def app():
    return Receiver()


@pytest.fixture(scope="package")
def running_agent(tmp_path_factory):
    with ExampleAgent(tmp_path_factory.mktemp("agent")) as agent:
        yield agent


@pytest.fixture
def agent(running_agent, tmp_path):
    """The examples' SDK agent, named in a receiver.toml in the test's folder."""
    running_agent.forget_started()
    settings = f'[sources.default]\nagent = "{running_agent.url}"\n'
    (tmp_path / "receiver.toml").write_text(settings)
    return running_agent
