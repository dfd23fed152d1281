import sys

import pytest
from structlog.testing import capture_logs

from tests.agents.scripted import ScriptedAgent
from tests.agents.support import OLD_SDK, SdkAgent, Shop
from tests.support import unavailable


@pytest.fixture(scope="package")
def new_sdk(tmp_path_factory):
    with SdkAgent(sys.executable, "agent_1_0.py", tmp_path_factory.mktemp("agent")) as agent:
        yield agent


@pytest.fixture(scope="package")
def old_sdk(tmp_path_factory):
    if not OLD_SDK.exists():
        unavailable("a2a-sdk 0.3 is not installed in .venv-a2a03; `make test` does that")
    with SdkAgent(OLD_SDK, "agent_0_3.py", tmp_path_factory.mktemp("agent")) as agent:
        yield agent


@pytest.fixture(params=["1.0", "0.3"])
def agent(request):
    """An agent on the SDK of each version. "0.3 on 1.x" is the new SDK speaking the old one."""
    agent = request.getfixturevalue("old_sdk" if request.param == "0.3" else "new_sdk")
    agent.protocol = request.param[:3]
    agent.steer(reset=True)
    return agent


@pytest.fixture
def shop(tmp_path, ledger_url, agent):
    shop = Shop(tmp_path, ledger_url, agent)
    yield shop
    shop.close()


@pytest.fixture
def stand(ledger_url):
    return ScriptedAgent(ledger_url)


@pytest.fixture
def quick(tmp_path):
    """For what does not depend on the database."""
    return ScriptedAgent(str(tmp_path / "receiver.db"))


@pytest.fixture
def sqlite_shop(tmp_path, agent):
    """For what does not depend on the database."""
    shop = Shop(tmp_path, str(tmp_path / "receiver.db"), agent)
    yield shop
    shop.close()


@pytest.fixture
def logged():
    """Call it with an event's name for the events of that name that this process has logged."""
    with capture_logs() as events:
        yield lambda name: [event for event in events if event["event"] == name]
