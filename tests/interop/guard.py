"""The guard before real agents: the SDK's own client repeats its sends, and the work runs once."""

import asyncio
import json
import shutil
import sys
import uuid
from contextlib import AsyncExitStack

import httpx

import tests.guard  # noqa: F401  (it sets the SDK up)

# isort: split
from a2a.client import A2ACardResolver, ClientConfig, create_client
from a2a.helpers import new_text_message
from a2a.types import AgentCard, Role, SendMessageRequest, TaskState

from receiver.client.model import IDEMPOTENT_SEND
from tests.guard.support import MODES, process
from tests.interop.frameworks import AGENTS, Agent, running
from tests.ports import free_port

HEADER = ["Guarded agent", "As", "Interfaces", "Sends", "Repeats", "Runs of the work"]
GUARDED = (
    Agent("Python SDK 0.3", "old_sdk", asks=True, is_guarded=True),
    Agent("Strands 1.70", "strands", is_guarded=True),
    Agent("Google ADK 2.17", "adk", asks=True, is_guarded=True),
    AGENTS["js"],
)


def check_guards(folder, failed):
    """A row for each agent. `failed` is the cell for a check that fails."""
    rows = []
    for agent in GUARDED:
        own = folder / agent.framework
        shutil.rmtree(own, ignore_errors=True)
        own.mkdir(parents=True)
        with running(agent, own) as url:
            try:
                cells = asyncio.run(_check(agent, url, own))
            except Exception as error:
                print(f"{agent.title}: {error!r} (see {own})", file=sys.stderr)
                cells = ["", "", "", failed]
        rows.append([agent.title, "middleware" if agent.is_guarded else "proxy", *cells])
    return rows


async def _check(agent, url, folder):
    async with AsyncExitStack() as stack:
        if not agent.is_guarded:
            port = free_port()
            command = ("receiver", "guard", "--agent", url, "--port", port)
            await stack.enter_async_context(process(*command, port=port, cwd=folder))
            url = f"http://127.0.0.1:{port}"
        http = await stack.enter_async_context(httpx.AsyncClient(trust_env=False, timeout=60))
        card = await A2ACardResolver(http, url).get_agent_card(
            http_kwargs={"headers": {"A2A-Version": "1.0"}}
        )
        assert IDEMPOTENT_SEND in [each.uri for each in card.capabilities.extensions]
        sends, names = 0, []
        for interface in card.supported_interfaces:
            assert interface.url.startswith(url), f"the card names {interface.url}"
            names.append(f"{interface.protocol_binding} {interface.protocol_version[:3]}")
            only = AgentCard(supported_interfaces=[interface], capabilities=card.capabilities)
            sends += sum(await asyncio.gather(*(_converse(agent, only, mode) for mode in MODES)))
    notes = [json.loads(line) for line in (folder / "work.jsonl").read_text().splitlines()]
    # Some agents ask without doing any work, so questions are not counted.
    runs = sum(note["event"] == "began" and note["text"] != "ask" for note in notes)
    assert runs == sends, f"{sends} sends ran {runs} times"
    return [", ".join(names), str(sends), str(sends * len(MODES)), str(runs)]


async def _converse(agent, card, mode):
    """Send in one mode, and repeat in each. Returns the number of sends that are work."""
    task = await _send_and_repeat(card, mode, "hello", TaskState.TASK_STATE_COMPLETED)
    assert "echo: hello" in "".join(part.text for each in task.artifacts for part in each.parts)
    if not agent.asks:
        return 1
    task = await _send_and_repeat(card, mode, "ask", TaskState.TASK_STATE_INPUT_REQUIRED)
    ids = {"task_id": task.id, "context_id": task.context_id}
    await _send_and_repeat(card, mode, "blue", TaskState.TASK_STATE_COMPLETED, **ids)
    return 2


async def _send_and_repeat(card, mode, text, state, **ids):
    message = new_text_message(text, role=Role.ROLE_USER, **ids)
    message.message_id = str(uuid.uuid4())
    first = await _send(card, mode, message)
    task_id = first.task.id or first.status_update.task_id
    for again in ("at once", "streamed", "blocking"):
        task = (await _send(card, again, message)).task
        assert task.id == task_id, f"a repeat that is {again} got another task"
    assert task.status.state == state, f"{text!r}, sent {mode}, ended in {task.status}"
    return task


async def _send(card, mode, message):
    """The first event of the answer, once it has ended."""
    async with httpx.AsyncClient(trust_env=False, timeout=60, verify=False) as http:
        config = ClientConfig(
            streaming=mode == "streamed",
            polling=mode == "at once",
            httpx_client=http,
            supported_protocol_bindings=[card.supported_interfaces[0].protocol_binding],
        )
        client = await create_client(card, config)
        events = client.send_message(SendMessageRequest(message=message))
        first, *_ = [each async for each in events]
    return first
