"""Talking to the agents of all sources: send, enqueue, reply, cancel, track and follow."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Unpack

from receiver.agents import calls
from receiver.agents.agent import Agent
from receiver.agents.calls import LabelOptions, SendOptions, require_text
from receiver.agents.deliver import AwaitedSend
from receiver.agents.enqueued import find_send
from receiver.agents.reconcile import Reconciled, reconcile
from receiver.agents.scheduler import Scheduler
from receiver.agents.send import Sender
from receiver.agents.sent import Sent, as_sent, failure_of, sent_from
from receiver.agents.stream import Streams
from receiver.client.errors import TASK_NOT_FOUND
from receiver.errors import AgentError, InvalidPayload, KeyConflict, SetupError
from receiver.intake.intake import Intake
from receiver.ledger.ledger import Ledger
from receiver.ledger.sends.model import NewSend, Send, SendState, send_key
from receiver.ledger.tasks.labels import NO_LABELS
from receiver.logs import log
from receiver.protocol import jsontext
from receiver.protocol.digest import task_key
from receiver.protocol.model import QUESTIONS, Content, Part
from receiver.settings import DEFAULT_SOURCE, Settings
from receiver.util.background import Jobs, cancel_and_wait, with_role

if TYPE_CHECKING:
    import httpx

    from receiver.agents.checkup import Checkup


class Agents:
    def __init__(
        self,
        settings: Settings,
        ledger: Ledger,
        intake: Intake,
        transport: "httpx.AsyncBaseTransport | None" = None,
    ) -> None:
        self._settings = settings
        self._ledger = ledger
        self._intake = intake
        self._transport = transport
        self._senders: dict[str, Sender] = {}
        self._streams = Streams(settings.max_streams)
        self._jobs = Jobs()
        self._schedulers: dict[str, asyncio.Task[None]] = {}
        self._followers = Counter[str]()  # how many want each source's scheduler
        self._may_schedule = True

    async def aclose(self) -> None:
        try:
            await self.stop_scheduling()
        finally:
            await asyncio.gather(*(sender.aclose() for sender in self._senders.values()))

    async def stop_scheduling(self) -> None:
        """For good, whoever is still following. Calls that are under way go on."""
        self._may_schedule = False
        await self._jobs.stop()

    async def send(
        self, content: Content, *, key: str, may_push: bool = True, **options: Unpack[SendOptions]
    ) -> Sent:
        """Start a task, once for `key`. Pass `may_push=False` if no webhook serves the source."""
        now = self._ledger.clock.now()
        new = calls.new_send(self._settings, now, content, key, may_push=may_push, **options)
        send = await self._deliver(new)
        if send.state != SendState.SENT:
            raise failure_of(send)
        return sent_from(send, new.source, key)

    async def _deliver(self, new: NewSend) -> Send:
        following = partial(self.following, [new.source])
        return await AwaitedSend(self._sender(new.source), following).run(new)

    async def enqueue(self, content: Content, *, key: str, **options: Unpack[SendOptions]) -> Sent:
        new = calls.new_send(self._settings, self._ledger.clock.now(), content, key, **options)
        return sent_from(await self._ledger.sends.enqueue(new), new.source, key)

    async def reply(
        self,
        task: Sent | str,
        content: Content,
        *,
        key: str,
        source: str | None = None,
        question: str | int | None = None,
    ) -> Sent | None:
        """Answer a question, once for `key`. None: not sent, as the question is not current.

        A caller names the `question` by the id of its update, and a run by that update's seq.
        Without it, the question is the one that the task is asking when the key is first used.
        """
        # A question that is named belongs to the task that is named, even if another continues it.
        is_exact = question is not None and isinstance(task, str)
        source, task_id, _ = await self.resolve(task, source, exact=is_exact)
        sender, following = self._sender(source), self._ledger.following
        require_text("key", key)
        if task_id is None:
            return None
        earlier = await self._ledger.sends.get(send_key(source, key, "reply"))
        asked = earlier and earlier.reply_to and await following.task_by_key(earlier.reply_to)
        if asked and await following.latest_id(source, asked.task_id) == task_id:
            task_id = asked.task_id  # the call is repeated, and its first has led to this task
        known = await following.task(source, task_id)
        if isinstance(question, int):
            seq = question
        elif question is not None:
            require_text("question", question)
            seq = await self._ledger.sends.question_seq(task_key(source, task_id), question) or 0
            if not seq and known and not known.has_ended:
                raise InvalidPayload(f"question: {task_id!r} has no status update {question!r}")
        elif earlier and earlier.question and earlier.reply_to == task_key(source, task_id):
            seq = earlier.question
        else:
            if not (known and known.state in QUESTIONS):  # the question may not have come yet
                await self._refresh(sender.agent, task_id)
                known = await following.task(source, task_id)
            seq = (known and known.status_seq) or 0
        new = calls.new_reply(
            self._settings,
            content,
            key,
            source=source,
            task_id=task_id,
            labels=known.labels if known else NO_LABELS,
            seq=seq,
            question=question,
        )
        is_current = known and known.state in QUESTIONS and known.status_seq == seq
        if question is not None and not is_current and earlier is None:
            log.info("reply.not_sent", source=source, task=task_id)
            return None
        send = await self._deliver(new)
        return sent_from(send, source, key) if send.state == SendState.SENT else None

    async def answer_by_hand(self, source: str, task_id: str, question: str, text: str) -> bool:
        """An operator's reply. False: the question has another answer, or is no longer current.

        To a question that is data, a JSON object is sent as data.
        """
        content: Content = text
        task = await self._ledger.tasks.load(source, task_id)
        if task and task.question and task.question.data is not None and text.lstrip()[:1] == "{":
            try:
                content = Part(data=jsontext.loads(text))
            except InvalidPayload as error:
                raise InvalidPayload(str(error).replace("the body", "the answer")) from None
        sends, asking = self._ledger.sends, task_key(source, task_id)
        replies = await sends.replies(asking, await sends.question_seq(asking, question) or 0)
        given_up = sum(each.state == SendState.DISCARDED for each in replies)
        key = f"operator-{question}-{given_up + 1}"
        with suppress(KeyConflict):
            sent = await self.reply(task_id, content, key=key, source=source, question=question)
            return sent is not None
        return False

    async def _refresh(self, agent: Agent, task_id: str) -> None:
        if known := await self._ledger.following.task(agent.source, task_id):
            await agent.fetch(known)
            return
        try:
            await agent.track(task_id, NO_LABELS)
        except AgentError as error:
            if error.code != TASK_NOT_FOUND:
                raise

    async def cancel(self, task: Sent | str, *, source: str | None = None) -> None:
        """Ask the agent to stop a task, or discard a send that it does not have yet."""
        source, task_id, send = await self.resolve(task, source)
        agent = self._sender(source).agent
        while send and send.state != SendState.DISCARDED and task_id is None:
            if send.state == SendState.SENT:  # it was answered with a message alone
                return
            if send.state == SendState.UNSURE:  # discarding it would not stop the work
                raise failure_of(send)
            if send.state == SendState.SENDING:
                await self._sender(source).wait_for_change(send, 1.0)
            else:
                await self._ledger.sends.discard(send, "it was cancelled")
            source, task_id, send = await self.resolve(task, source)
        if task_id is not None:
            await agent.cancel(task_id)

    async def resolve(
        self, task: Sent | str, source: str | None, *, exact: bool = False
    ) -> tuple[str, str | None, Send | None]:
        """The source and the task's id, if there is one yet, and else the send."""
        sent = as_sent(task, source)
        send, task_id = None, sent.task_id
        if task_id is None and sent.key is not None:
            send = await find_send(self._settings, self._ledger, sent.source, sent.key)
            task_id = send.read_answer()[0]
        if task_id is not None and not exact:
            task_id = await self._ledger.following.latest_id(sent.source, task_id)
        return sent.source, task_id, send

    async def track(self, task_id: str, **options: Unpack[LabelOptions]) -> Sent:
        """Adopt a task that was started elsewhere, running or ended."""
        require_text("task_id", task_id)
        source = options.get("source", DEFAULT_SOURCE)
        labels = calls.task_labels(options, self._ledger.clock.now())
        snapshot = await self._sender(source).agent.track(task_id, labels)
        return Sent(task_id=task_id, context_id=snapshot.context_id, source=source)

    @asynccontextmanager
    async def following(self, sources: Iterable[str] | None = None) -> AsyncIterator[None]:
        """Run the schedulers of these sources, or of all, unless another process does.

        It may be nested, and may be entered and left in different asyncio tasks.
        """
        async with AsyncExitStack() as stack:
            for source in self._settings.sources if sources is None else sources:
                if not self._followers[source]:
                    earlier = self._schedulers.get(source)
                    self._schedulers[source] = self._jobs.start(self._schedule(source, earlier))
                self._followers[source] += 1
                stack.push_async_callback(self._stop_following, source)
            yield

    def scheduler(self, source: str) -> Scheduler:
        """Each source has its own, with its own limits, so that a slow agent holds up no other."""
        sender = None
        with suppress(SetupError):  # it has no agent, or this process cannot call it
            sender = self._sender(source)
        return Scheduler(source, self._settings, self._ledger, self._intake, sender, self._streams)

    async def _schedule(self, source: str, earlier: asyncio.Task[None] | None) -> None:
        if earlier:  # or its release would take the role from this one
            await asyncio.wait([earlier])
        if not self._may_schedule:
            return
        role = f"follow-{source}"
        try:
            self._sender(source)
        except SetupError as error:
            # A process that cannot call the agent must not keep another from doing so.
            role = f"deadlines-{source}"
            if self._settings.source(source).agent:
                log.error("reconcile.off", source=source, error=str(error))
        await with_role(self._ledger.roles, role, lambda: self.scheduler(source).run())

    async def _stop_following(self, source: str) -> None:
        self._followers[source] -= 1
        if not self._followers[source]:
            await cancel_and_wait(self._schedulers[source])

    async def reconcile_now(self, source: str | None = None) -> Reconciled:
        """Ask for every unfinished task of one source, or of all that have an agent."""
        result = Reconciled()
        for sender in [self._sender(name) for name in self._chosen(source)]:
            await reconcile(sender.agent, result)
        return result

    async def check(self, source: str | None = None, account: str | None = None) -> list["Checkup"]:
        """Try the agent of one source, or of each, without starting a task."""
        from receiver.agents import checkup

        async def check_one(name: str) -> checkup.Checkup:
            try:
                agent = self._sender(name).agent
            except SetupError as error:
                return checkup.Checkup(source=name, reachable=False, error=str(error))
            found = await checkup.check(agent.client, self._settings, name, account)
            await agent.note_health(found.error)
            return found

        return await asyncio.gather(*map(check_one, self._chosen(source)))

    def _chosen(self, source: str | None) -> list[str]:
        if source is not None:
            calls.require_agent(self._settings, source)
            return [source]
        if not (sources := [name for name, each in self._settings.sources.items() if each.agent]):
            raise SetupError(
                "no source has an agent to ask. Set `agent` under [sources.NAME] in receiver.toml"
            )
        return sources

    def _sender(self, source: str) -> Sender:
        if source not in self._senders:
            calls.require_agent(self._settings, source)
            agent = Agent(source, self._settings, self._ledger, self._intake, self._transport)
            self._senders[source] = Sender(agent)
        return self._senders[source]
