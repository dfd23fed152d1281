"""The push config that goes with a send, or that a caller asks for."""

import pytest

from receiver import AgentError
from receiver.agents.push_config import push_config
from receiver.settings import Jwt
from tests.agents.scripted import error, result
from tests.support import snapshot


@pytest.mark.parametrize(("updates", "is_sent"), [("auto", True), ("push", False)])
async def test_an_agent_without_push_gets_the_send_without_a_config(quick, updates, is_sent):
    async def answer(params):
        has_config = "taskPushNotificationConfig" in params["configuration"]
        return error(-32003, "no push") if has_config else result(snapshot("t", "working"))

    quick.answer = answer
    async with quick.open(source={"updates": updates}) as agents:
        if is_sent:
            assert (await agents.send("go", key="k")).task_id == "t"
        else:
            with pytest.raises(AgentError, match="no push"):
                await agents.send("go", key="k")
    assert len(quick.calls) == 1 + is_sent


@pytest.mark.parametrize(
    ("protocol", "source", "scheme"),
    [
        ("1.0", {}, {"scheme": "Bearer"}),
        ("0.3", {}, {"schemes": ["Bearer"]}),
        (None, {}, None),
        ("1.0", {"jwt": Jwt(jwks_url="http://127.0.0.1/keys")}, None),
    ],
)
async def test_a_push_config_has_authentication_on_request(quick, protocol, source, scheme):
    async with quick.open(source=source):
        settings, ledger = quick.components.settings, quick.components.ledger
        config = await push_config(
            settings, ledger, source="default", one_task=True, ref=None, protocol=protocol
        )

    assert config.get("authentication") == (scheme and scheme | {"credentials": config["token"]})
