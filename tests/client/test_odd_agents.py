"""From a send to its handler, with agents that sit behind gateways or bend the protocol."""

import pytest

from receiver import AgentError
from tests.client.odd_agents import CASES
from tests.client.support import app_for
from tests.support import until


@pytest.mark.parametrize("case", CASES)
async def test_an_odd_agent_gives_the_right_outcome(case, tmp_path):
    ended, overdue = [], []
    with case() as agent:
        app = app_for(tmp_path, agent.url)

        @app.on_status("completed", "failed", "canceled", "rejected")
        async def note(task):
            ended.append((task.ref, task.state, task.text, task.gone))

        @app.on_status("input-required")
        async def reply(run):
            await run.reply(agent.reply)

        @app.on_overdue()
        async def miss(task):
            overdue.append(task.ref)

        async with app.running():
            if agent.warm_up:
                with pytest.raises(AgentError):
                    await app.wait(await app.send("go", key="first"), timeout=30)
            if agent.error:
                with pytest.raises(AgentError, match=agent.error):
                    await app.send("go", key="k")
            else:
                await app.send("go", key="k", ref="order", deadline=600)
                await until(lambda: ended)

    assert ended == ([] if agent.error else [("order", agent.state, agent.text, False)])
    assert "order" not in overdue
    assert agent.started == agent.starts
