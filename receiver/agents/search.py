"""Finding out whether an agent has a message: a send by its list of tasks, a reply by its task.

Not finding a message proves nothing, so a search that fails changes nothing either.
"""

import asyncio
from collections.abc import Sequence

from msgspec.structs import replace

from receiver.agents.agent import Agent, concerns_all
from receiver.agents.exchange import message_id_of
from receiver.errors import AgentError
from receiver.ledger.sends.model import Request, Send, SendState
from receiver.ledger.sends.tokens import token_hash
from receiver.ledger.tasks.following import FollowedTask
from receiver.logs import log
from receiver.protocol.events import Snapshot
from receiver.protocol.model import QUESTIONS, TERMINAL, State, Status

_MOST_PAGES = 1000  # of one search
_CLOCK_SKEW = 60.0  # seconds by which a first search allows the agent's clock to be behind


class Search:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._sends = agent.ledger.sends
        self._following = agent.ledger.following
        self._at_once = asyncio.Semaphore(agent.settings.reconcile_concurrency)

    def next_at(self, send: Send) -> float:
        """After half of the time that it has been unsure, and also when `send_wait` is over."""
        now, settings = self._agent.clock.now(), self._agent.settings
        since = send.unsure_at or now
        next_at = now + min(max((now - since) / 2, 0.5), settings.reconcile_max)
        waited_at = since + settings.send_wait
        return min(next_at, waited_at) if waited_at > now else next_at

    async def look_for(self, sends: Sequence[Send]) -> None:
        """Mark as sent what is found of one reply, or of sends of one account and context."""
        agent = self._agent
        unseen = {message_id_of(send): send for send in sends if not await self._is_in_ledger(send)}
        if not unseen or agent.reads(sends[0].account).retry_at > agent.clock.now():
            return
        try:
            async with self._at_once:
                if sends[0].is_reply:
                    await self._check_question(sends[0])
                else:
                    await self._read_list(unseen)
        except AgentError as error:
            log.info("send.not_found", source=agent.source, error=str(error))

    # Sends

    async def _is_in_ledger(self, send: Send) -> bool:
        """Mark a send as sent if its task was recorded apart from it."""
        if heard := await self._sends.task_heard_of(send.key):  # by an earlier version
            await self._sends.mark_sent(send, heard[0], (*heard, None))
            return True
        # An answer that is a message alone is recorded first, and the process may then have died.
        task = await self._agent.ledger.tasks.load(send.source, message_id_of(send))
        if task and task.ended and task.status.message:
            answer = (None, task.context_id, task.status.message.to_dict())
            await self._sends.mark_sent(send, task.id, answer)
            return True
        return False

    async def _read_list(self, unseen: dict[str, Send]) -> None:
        agent, first = self._agent, next(iter(unseen.values()))
        account, tokens = first.account or None, list[str | None]([None])
        if not (await agent.client.profile(account)).lists:
            return
        # Later searches reach further back, in case the agent's clock is far behind.
        tried_at = min(send.tried_at or 0 for send in unseen.values())
        since = tried_at - _CLOCK_SKEW - max(0.0, agent.clock.now() - tried_at)
        while unseen and len(tokens) <= _MOST_PAGES:
            try:
                page = await agent.client.list_tasks(
                    account=account,
                    page_token=tokens[-1],
                    context_id=first.context_id,
                    since=since,
                    with_artifacts=False,
                )
            except AgentError as error:
                if concerns_all(error):
                    agent.reads(account).pause(agent.retry_after(error))
                raise
            for task in page.tasks:
                for message in task.history:
                    if send := unseen.pop(message.id, None):
                        await self._adopt(send, task)
            if page.next_token in tokens:  # None is the end, and a repeat would never end
                return
            tokens.append(page.next_token)

    async def _adopt(self, send: Send, listed: Snapshot) -> None:
        """Record a listed task. A list has no artifacts, which the handlers of an ending need."""
        agent = self._agent
        known = await self._following.task(send.source, listed.task_id)
        if listed.status.state in TERMINAL:
            try:
                listed = await agent.get(listed.task_id, send.account or None, listed.context_id)
            except AgentError:  # its polls will get the ending, or report why they cannot
                listed = replace(listed, status=Status(state=State.WORKING), timestamp_text=None)
        # With a token, so that one transaction records the task and marks the send as sent.
        token = await agent.ledger.tokens.issue(send.source, labels=send.labels, send=send.key)
        as_of = known.update_count if known else 0
        await agent.intake.receive(listed, source=send.source, as_of=as_of, token=token_hash(token))

    # Replies

    async def task_to_answer(self, reply: Send, request: Request) -> FollowedTask | None:
        """The task that waits for this reply. None: the reply has been found, or discarded."""
        task = await self._check_question(reply)
        if task and request.is_only_reply:
            others = await self._sends.replies(str(reply.reply_to), reply.question or 0)
            states = {each.state for each in others if each.key != reply.key}
            # An agent can take a while to withdraw a question that has been answered.
            if SendState.SENT in states:
                await self._drop(reply, "the question has another reply")
                return None
            if SendState.UNSURE in states:
                raise AgentError("another reply to this question may have reached the agent")
        return task

    async def _check_question(self, reply: Send) -> FollowedTask | None:
        """The task, if it still asks the reply's question and does not have the reply.

        Each unsure reply to that question which is in the task's history becomes sent.
        """
        agent, key = self._agent, str(reply.reply_to)
        task = await self._following.task_by_key(key)
        # Asked before the first try too: the update that ended the question may never have come.
        found = await agent.fetch(task) if task else None
        history = {message.id for message in found.snapshot.history} if found else ()
        for each in await self._sends.replies(key, reply.question or 0) or [reply]:
            if task and each.unsure_at is not None and message_id_of(each) in history:
                answer = (task.task_id, task.context_id, None)
                await self._sends.mark_sent(each, task.task_id, answer)
                if each.key == reply.key:
                    return None
        if task and found is None and not agent.may_know(task):
            await agent.mark_gone(task.task_id)
        else:
            task = await self._following.task_by_key(key)
            if task and task.state in QUESTIONS and task.status_seq == reply.question:
                return task
        await self._drop(reply, "its question is no longer open")
        return None

    async def _drop(self, reply: Send, reason: str) -> None:
        if await self._sends.discard(reply, reason):
            log.info("reply.not_sent", source=reply.source, reason=reason)
