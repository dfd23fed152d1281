"""A message that starts a task."""

from receiver.agents.agent import Agent
from receiver.agents.exchange import Exchange, PushOffer, takes_push
from receiver.agents.outgoing import Outgoing
from receiver.agents.sent import Sent
from receiver.client import messages
from receiver.client.errors import AgentUnreachable, Refusal
from receiver.errors import AgentError
from receiver.ledger.sends.keys import Send, SendKey, TaskIds
from receiver.ledger.tasks.labels import TaskLabels
from receiver.protocol.events import Snapshot
from receiver.protocol.model import Json


class FirstMessage(Outgoing):
    """Each try has a one-task token, which carries the labels.

    A try has arrived if an update has come with its token, or if the agent lists a task that has
    the message in its history.
    """

    def __init__(
        self, agent: Agent, key: SendKey, message: Json, labels: TaskLabels, *, may_push: bool
    ) -> None:
        super().__init__(agent, key, message)
        self._labels = labels
        self._may_push = may_push

    async def _find_earlier_try(self, send: Send) -> Sent | None:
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
            page = await self._agent.client.list_tasks(with_artifacts=False)
        except AgentError as error:
            if _is_temporary(error):
                raise  # the task may exist, so the message must not be sent again yet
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


def _is_temporary(error: AgentError) -> bool:
    """A call that broke off or timed out does not count, as ListTasks may always end that way."""
    if isinstance(error, Refusal):
        return error.is_outage
    return isinstance(error, AgentUnreachable) and not error.lost
