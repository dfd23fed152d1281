"""A message that starts a task."""

from receiver.agents import messages
from receiver.agents.agent import Agent
from receiver.agents.exchange import Exchange, PushOffer, takes_push
from receiver.agents.outgoing import Outgoing
from receiver.agents.sent import AgentError, Sent
from receiver.ledger.deliveries.entries import TaskLabels
from receiver.ledger.sends import Send, SendKey, TaskIds
from receiver.protocol.events import Snapshot
from receiver.protocol.model import Json


class FirstMessage(Outgoing):
    """Each try has a one-task token, which carries the labels.

    Its trace is a task that has arrived with such a token, or one that the agent lists with it.
    """

    def __init__(
        self, agent: Agent, key: SendKey, message: Json, labels: TaskLabels, *, may_push: bool
    ) -> None:
        super().__init__(agent, key, message)
        self._labels = labels
        self._may_push = may_push

    async def _find_trace(self, send: Send) -> Sent | None:
        if not send.tries:
            return None
        task: TaskIds | Snapshot | None = await self._key.task_heard_of()
        is_last_look = send.busy_until <= self._ledger.clock.now()
        if task is None and is_last_look and send.tries > send.refusals:
            task = await self._find_in_list()
        if task is None:
            return None
        # The try may have had a push config, so the task must not be streamed.
        await self._agent.expect_updates(task.task_id, "push")
        return Sent(task_id=task.task_id, context_id=task.context_id)

    async def _find_in_list(self) -> Snapshot | None:
        """Look for the message in the agent's latest tasks, and record the one that has it."""
        if (await self._agent.profile()).route.version != "1.0":
            return None
        try:
            page = await self._agent.client.list_tasks(None)
        except AgentError:
            return None  # ListTasks is optional
        for task in page.tasks:
            if any(message.id == self._message["messageId"] for message in task.history):
                return (await self._agent.fetch_with_labels(task.task_id, self._labels)).snapshot
        return None

    async def _try(self, send: Send) -> Sent:
        pushes = self._may_push and await takes_push(self._agent)
        token = await self._ledger.tokens.issue(self._source, labels=self._labels, send=send.key)
        push = PushOffer(config_id=messages.message_id(send.key), token=token) if pushes else None
        exchange = Exchange(self._agent, self._message, token=token, labels=self._labels)
        return await exchange.run(push)
