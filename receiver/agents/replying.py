"""An answer to one of a task's questions."""

from msgspec.structs import replace

from receiver.agents.agent import Agent
from receiver.agents.exchange import Exchange, PushOffer, takes_push
from receiver.agents.outgoing import Outgoing
from receiver.agents.sent import Sent
from receiver.client.messages import message_id
from receiver.ledger.sends.keys import Send, SendKey
from receiver.ledger.tasks.following import FollowedTask
from receiver.logs import log
from receiver.protocol.digest import task_key
from receiver.protocol.model import QUESTIONS, Json, present

# After a reply times out, wait 8 times `agent_timeout` for it to appear in the history. By default
# that is 4 minutes, which is less than a handler's timeout.
_TIMEOUTS_FOR_SLOW_REPLY = 8


class Reply(Outgoing):
    """A reply has arrived if its message id is in the task's history.

    `question` is the seq of the status that the caller has named, if any. Only the first reply to a
    named question is sent: this one waits for another that is under way.
    """

    def __init__(
        self, agent: Agent, key: SendKey, message: Json, *, task_id: str, question: int | None
    ) -> None:
        super().__init__(agent, key, message)
        self._task_id = task_id
        self._task_key = task_key(agent.source, task_id)
        self._question = question
        self._is_gone = False
        self._history: set[str] = set()  # the ids of the messages that the agent has

    def _wait_before_resending(self, silent_for: float) -> float:
        # Until its executor's first event, the Python SDK 1.4 neither answers nor shows a reply.
        timeout = self._settings.agent_timeout
        timed_out = silent_for >= min(timeout, self._settings.send_timeout)
        return self._settings.send_wait + (_TIMEOUTS_FOR_SLOW_REPLY * timeout if timed_out else 0)

    async def _find_earlier_try(self, send: Send) -> Sent | None:
        # Asked before the first try too: the update that ended the question may never have come.
        found = await self._agent.refresh(self._task_id)
        self._is_gone = found is None
        self._history = {message.id for message in found.snapshot.history} if found else set()
        if found and self._is_in_history(send):
            return Sent(task_id=self._task_id, context_id=found.snapshot.context_id)
        return None

    async def _claim(self, send: Send) -> bool:
        task = await self._ledger.following.task(self._source, self._task_id)
        # Once the question is no longer current, nothing will be sent, so there is no need to wait.
        is_current = task and self._question is not None and task.status_seq == self._question
        alone_for = self._task_key if is_current else None
        return await self._key.claim(send.tries, self._claim_seconds, alone_for=alone_for)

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
        if task.state not in QUESTIONS or self._question is None:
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
