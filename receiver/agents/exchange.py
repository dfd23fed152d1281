"""One try of a send: the call, and the recording of its answer, which may be a whole stream."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from receiver.agents.agent import Agent
from receiver.agents.push_config import with_authentication
from receiver.client.errors import Refusal
from receiver.client.messages import message_id
from receiver.client.model import Call, Profile, update_mode
from receiver.errors import AgentError
from receiver.ledger.sends.model import DAY, Request, Send, Try
from receiver.ledger.sends.tokens import new_token, token_hash
from receiver.ledger.tasks.following import FollowedTask
from receiver.logs import log
from receiver.protocol.digest import digest
from receiver.protocol.events import ArtifactEvent, Event, MessageEvent, Snapshot, StatusEvent
from receiver.protocol.jsontext import dumps
from receiver.protocol.model import QUESTIONS, TERMINAL, Json, Message, present

if TYPE_CHECKING:
    from receiver.client.client import Answer

_AFTER_ENDING = 1.0  # seconds for which a stream may stay open after its task has ended


def message_id_of(send: Send) -> str:
    """The id of a send's message. A reply gets a new one after each refusal."""
    return message_id(send.key, send.refusals if send.reply_to else 0)


class Exchange:
    """`asking` is the task that a reply is for, as it was before the call.

    `identity` is that of the first try, for a repeat that the agent must recognise.
    """

    def __init__(
        self,
        agent: Agent,
        send: Send,
        request: Request,
        asking: FollowedTask | None,
        identity: str | None,
    ) -> None:
        self._agent = agent
        self._settings = agent.settings
        self._source = agent.source
        self._sends = agent.ledger.sends
        self._send = send
        self._request = request
        self._asking = asking
        self._identity = identity
        self._labels = asking.labels if asking else send.labels
        self._token = new_token()
        self._push_id: str | None = None  # of the push config. A later one with this id replaces it
        self._task_id: str | None = None
        self._context_id: str | None = None
        self._message: Message | None = None  # the answer, while nothing but messages has come
        self._has_task = False
        self.was_accepted = False  # the agent has answered with a result
        self.holds_stream = False

    async def plan(self) -> Try:
        """Find out all that the call needs, so that little can fail once the try has begun."""
        agent, account = self._agent, self._labels.account
        profile = await agent.client.profile(account)
        identity = await agent.client.identity(account)
        if self._request.may_push and update_mode(profile, self._settings, self._source) == "push":
            self._push_id = await self._push_config_id()
        keeps_for = profile.keeps_keys_for
        self._planned = Try(
            id=token_hash(self._token),
            follow=self._follow(profile),
            labels=self._labels,
            is_only_reply=self._request.is_only_reply,
            repeat_as=identity if keeps_for else None,
            repeat_until=agent.clock.now() + min(keeps_for, DAY) if keeps_for else None,
        )
        return self._planned

    async def _push_config_id(self) -> str | None:
        """A reply repeats its send's config, for agents that keep one only for a single message.

        A task that was started elsewhere gets none. Its config's id is not known, and beside a
        second config each update would come twice.
        """
        if self._asking is None:
            return message_id(self._send.key)
        if self._asking.follow not in (None, "push"):
            return None
        first = await self._sends.that_started(str(self._send.reply_to))
        return first and message_id(first)

    def _follow(self, profile: Profile) -> str:
        if self._asking:
            return self._asking.follow or "push"
        return "push" if self._push_id else self._agent.mode_without_push(profile)

    async def run(self) -> str | None:
        """Make the call, and return the task's id. A refused push config is left out once."""
        try:
            await self._call()
        except Refusal as refusal:
            if not self._may_be_about_push(refusal):
                raise
            self._push_id = None
            await self._change_follow(self._follow(await self._profile()))
            await self._call(first_route_only=not refusal.is_about_push)
            log.warning("agent.refused_push", source=self._source, error=str(refusal))
            refused = digest(self._settings.push_url(self._source))
            await self._agent.client.learn(refused_push_url=refused)
        return self._task_id

    def _may_be_about_push(self, refusal: Refusal) -> bool:
        if (
            refusal.lost
            or not self._push_id
            or self._settings.source(self._source).updates == "push"
        ):
            return False
        # An agent may act on a reply although it refuses it, so a reply is not repeated on a guess.
        profile = self._agent.client.known
        is_first_message = not self._asking and not (profile and profile.route_works)
        return refusal.is_about_push or (refusal.is_invalid_call and is_first_message)

    async def _call(self, *, first_route_only: bool = False) -> None:
        call = replace(self._build_call(await self._profile()), first_route_only=first_route_only)
        async with self._agent.client.open(call) as answer:
            self.was_accepted = True
            first = answer.first
            if answer.is_stream:
                self.holds_stream = True
                await self._change_follow("send")
                await self._record_stream(answer, first)
            elif isinstance(first, Snapshot | MessageEvent):
                await self._record(first)
            else:
                raise AgentError(
                    f"{answer.who} answered with neither a task nor a message", lost=True
                )
        if self._message and not self._has_task:
            await self._finish_with(self._message)

    def _build_call(self, profile: Profile) -> Call:
        send, settings = self._send, self._settings
        message = self._request.message | {"messageId": message_id_of(send)}
        if self._asking:
            message |= present(contextId=self._asking.context_id)
        configs: dict[str, Json] | None = None
        if self._push_id:
            url = settings.push_url(self._source)
            config = {"id": self._push_id, "url": url, "token": self._token}
            configs = {
                version: with_authentication(config, settings, self._source, version)
                for version in ("1.0", "0.3")
            }
        has_updates = self._planned.follow == "stream" or (self._push_id and profile.card_url)
        return Call(
            verb="send",
            account=self._labels.account,
            identity=self._identity,
            message=message,
            push_config=configs,
            idempotency_key=message_id(digest(message["messageId"], send.resends))
            if send.resends
            else message["messageId"],
            accepted_output_modes=tuple(self._request.accepted_output_modes or ()),
            blocks=not (profile.fetches or has_updates),
            omits_history=len(dumps(message)) > settings.max_body_bytes // 4,
        )

    async def _profile(self) -> Profile:
        return self._agent.client.known or await self._agent.client.profile(self._labels.account)

    async def _change_follow(self, follow: str) -> None:
        self._planned = replace(self._planned, follow=follow)
        await self._agent.patiently(
            partial(self._sends.change_try, self._send.key, self._planned.id, follow)
        )

    async def _record_stream(self, answer: "Answer", first: Event) -> None:
        """Hold the stream open to its end, since closing it may stop the agent's work."""
        event: Event | None = first
        try:
            while event is not None:
                state = event.status.state if isinstance(event, Snapshot | StatusEvent) else None
                if state in TERMINAL and isinstance(event, StatusEvent):
                    await self._record_final_snapshot(answer)
                await self._record(event)
                # The first event of a reply's stream may still show the question that it answers.
                is_answered = self._asking and event is first and isinstance(event, Snapshot)
                if state in TERMINAL or (state in QUESTIONS and not is_answered):
                    return
                async with asyncio.timeout(self._settings.send_timeout):
                    event = await answer.next_event()
        except (AgentError, TimeoutError) as error:
            if not (self._has_task or self._message):
                raise
            reason = str(error) or "it was silent for send_timeout"
            log.warning("stream.failed", source=self._source, task=self._task_id, error=reason)

    async def _record_final_snapshot(self, answer: "Answer") -> None:
        """Some agents send the whole task after its ending. The ending's handlers need that."""
        with suppress(TimeoutError, AgentError):
            async with asyncio.timeout(_AFTER_ENDING):
                after = await answer.next_event()
            if after is not None:
                await self._record(after)

    async def _record(self, event: Event) -> None:
        """The first event that names a task marks a send as sent, by the token that it binds."""
        agent, asking, known_id = self._agent, self._asking, self._task_id
        if known_id is not None and not isinstance(event, MessageEvent):
            event = replace(event, task_id=known_id)  # Agno reports a failure under a new id
        is_first = not (self._has_task or self._message)
        as_of = asking.update_count if asking and event.task_id == asking.task_id else 0
        receipt = await agent.patiently(
            partial(
                agent.intake.receive,
                event,
                source=self._source,
                as_of=as_of if is_first else None,
                token=self._planned.id if known_id is None else None,
                # A message without a task cannot become overdue.
                labels=self._labels if event.task_id else replace(self._labels, deadline_at=None),
                streamed=self.holds_stream,
            ),
            is_repeatable=not (isinstance(event, ArtifactEvent) and event.append),
        )
        if receipt.reason is not None:
            raise AgentError(f"the agent's answer was not recorded: {receipt.reason}", lost=True)
        self._task_id = known_id or event.task_id
        self._context_id = self._context_id or event.context_id
        if isinstance(event, MessageEvent):
            self._message = event.message
        elif not self._has_task:
            self._has_task = True
            if asking:
                await self._mark_sent(event.task_id, event.task_id, None)

    async def _finish_with(self, message: Message) -> None:
        """Store an answer that is a message alone. Without a task, it is also the result."""
        task_id = self._asking.task_id if self._asking else self._task_id
        if task_id is not None:  # if the agent does not know it, a poll makes this its result
            return await self._mark_sent(task_id, task_id, message)
        result_id = message_id_of(self._send)
        record = partial(self._agent.record_result, result_id, message, self._labels)
        await self._agent.patiently(record)
        await self._mark_sent(result_id, None, message)

    async def _mark_sent(self, task_id: str, named: str | None, message: Message | None) -> None:
        context_id = self._context_id or (self._asking.context_id if self._asking else None)
        answer = (named, context_id, message.to_dict() if message else None)
        await self._agent.patiently(partial(self._sends.mark_sent, self._send, task_id, answer))
