"""A message that starts a task."""

from receiver.agents import messages
from receiver.agents.agent import Agent
from receiver.agents.exchange import Exchange, PushOffer, takes_push
from receiver.agents.outgoing import Outgoing
from receiver.agents.sent import Sent
from receiver.ledger.deliveries.entries import TaskLabels
from receiver.ledger.sends import Send, SendKey
from receiver.protocol.model import Json


class FirstMessage(Outgoing):
    """Each try has a one-task token, which carries the labels. Its trace is a task with one."""

    def __init__(
        self, agent: Agent, key: SendKey, message: Json, labels: TaskLabels, *, may_push: bool
    ) -> None:
        super().__init__(agent, key, message)
        self._labels = labels
        self._may_push = may_push

    async def _find_trace(self, send: Send) -> Sent | None:
        task = await self._key.task_heard_of() if send.tries else None
        if task is None:
            return None
        await self._agent.expect_updates(task.task_id, "push")
        return Sent(task_id=task.task_id, context_id=task.context_id)

    async def _try(self, send: Send) -> Sent:
        pushes = self._may_push and await takes_push(self._agent)
        token = await self._ledger.tokens.issue(self._source, labels=self._labels, send=send.key)
        push = PushOffer(config_id=messages.message_id(send.key), token=token) if pushes else None
        exchange = Exchange(self._agent, self._message, as_of=0, token=token, labels=self._labels)
        return await exchange.run(push)
