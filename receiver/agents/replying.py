"""An answer to one of a task's questions."""

from msgspec.structs import replace

from receiver.agents.agent import Agent
from receiver.agents.exchange import Exchange, PushOffer, takes_push
from receiver.agents.messages import message_id
from receiver.agents.outgoing import Outgoing
from receiver.agents.sent import Sent
from receiver.ledger.following import FollowedTask
from receiver.ledger.sends import Send, SendKey
from receiver.logs import log
from receiver.protocol.digest import task_key
from receiver.protocol.model import QUESTIONS, Json, present

_THINKING_TIME = 8  # agent timeouts: by default 4 minutes, which ends within a handler's timeout


class Reply(Outgoing):
    """Its trace is its message id in the task's history.

    With `only_first`, it is not sent if another reply to its question has arrived.
    """

    def __init__(
        self, agent: Agent, key: SendKey, message: Json, *, task_id: str, only_first: bool
    ) -> None:
        super().__init__(agent, key, message)
        self._task_id = task_id
        self._task_key = task_key(agent.source, task_id)
        self._only_first = only_first
        self._is_gone = False
        self._history: set[str] = set()  # the ids of the messages that the agent has

    def _time_to_show(self, silent_for: float) -> float:
        # Until its executor's first event, the Python SDK 1.4 neither answers nor shows a reply.
        timeout = self._settings.agent_timeout
        is_thinking = silent_for >= min(timeout, self._settings.send_limit)
        return self._settings.send_wait + (_THINKING_TIME * timeout if is_thinking else 0)

    async def _find_trace(self, send: Send) -> Sent | None:
        # Asked before the first try too: the update that ended the question may never have come.
        found = await self._agent.refresh(self._task_id)
        self._is_gone = found is None
        self._history = {message.id for message in found.snapshot.history} if found else set()
        if found and self._is_in_history(send):
            return Sent(task_id=self._task_id, context_id=found.snapshot.context_id)
        return None

    async def _try(self, send: Send) -> Sent | None:
        task = await self._ledger.following.task(self._source, self._task_id)
        if self._is_gone or task is None or not await self._is_still_asked(task):
            log.info("reply.not_sent", source=self._source, task=self._task_id)
            return None
        message = self._message | present(
            messageId=message_id(send.key, send.refusals), contextId=task.context_id
        )
        push = await self._push_offer(task)
        token = push.token if push else None
        exchange = Exchange(self._agent, message, task=task, token=token)
        sent = await exchange.run(push)
        return replace(sent, task_id=self._task_id, context_id=task.context_id)

    async def _is_still_asked(self, task: FollowedTask) -> bool:
        current = task.status_seq
        if current is None or await self._key.pin_question(current) != current:
            return False
        if task.state not in QUESTIONS or not self._only_first:
            return task.state in QUESTIONS
        # An agent can take a while to withdraw a question that another caller has answered.
        replies = await self._ledger.sends.tried_replies(self._task_key, current)
        return not any(each.answer is not None or self._is_in_history(each) for each in replies)

    def _is_in_history(self, reply: Send) -> bool:
        return message_id(reply.key, reply.refusals) in self._history

    async def _push_offer(self, task: FollowedTask) -> PushOffer | None:
        """The send's push config again, for agents that keep one only for a single message.

        A task that was started elsewhere gets none. Its config's id is not known, and beside a
        second config each update would come twice.
        """
        if task.follow not in (None, "push") or not await takes_push(self._agent):
            return None
        first = await self._ledger.sends.that_started(self._task_key)
        if first is None:
            return None
        token = await self._ledger.tokens.issue(self._source)
        return PushOffer(config_id=message_id(first.key), token=token)
