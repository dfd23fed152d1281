"""Sends to an agent on the official SDK, while senders die and answers are lost."""

import asyncio
import json
import multiprocessing
import random
import signal
import subprocess
import sys
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager

from tests.crash import program
from tests.crash.program import noted
from tests.crash.proxy import Proxy
from tests.ports import free_port, is_listening
from tests.server.audit import is_settled, rows
from tests.server.forked import Forked, forked_cli
from tests.support import environment

UNGUARDED = ("pushes", "lists", "neither")
# How often each fault comes. The proxy's are the methods of `Call`.
WEIGHTS = {
    "drop_the_answer": 25,
    "cut_the_answer_short": 10,
    "replace_the_answer_with_504": 15,
    "delay_the_answer": 12,
    "delay_the_answer_past_the_timeout": 8,
    "drop_the_request": 4,
    "delay_the_request_past_the_timeout": 6,
    "kill_the_sidecar": 10,
    "kill_the_caller": 10,
}
_PATIENCE = 120


class Stand:
    """An agent behind a proxy, sidecars with a source for each of its kinds, and a caller."""

    def __init__(self, folder, ledger, kinds):
        self.folder, self.ledger, self.kinds = folder, ledger, kinds
        self.agent_port = free_port()
        self.proxy = Proxy(self.agent_port)
        self.sidecars = []
        self.agent = self.caller = None
        self._env = {"RECEIVER_LEDGER": ledger, "RECEIVER_LOG_LEVEL": "warning"}

    @asynccontextmanager
    async def running(self, *, limit, seconds, replicas=1, settings="", source_settings=""):
        url = f"http://127.0.0.1:{self.proxy.port}"
        for kind in self.kinds:
            settings += f'\n[sources.{kind}]\nagent = "{url}/{kind}"\n{source_settings}'
        arguments = map(str, [self.agent_port, url, limit, seconds, *self.kinds])
        async with AsyncExitStack() as stack:
            with (self.folder / "agent.log").open("wb") as log:
                command = [sys.executable, "-m", "tests.crash.agent", *arguments]
                self.agent = subprocess.Popen(
                    command, cwd=self.folder, env=environment(), stdout=log, stderr=log
                )
            stack.enter_context(self.agent)
            stack.callback(self.agent.kill)
            stack.callback(self.kill_caller)
            for _ in range(replicas):
                app = ["--app", "tests.crash.program:app"]
                self.sidecars.append(
                    Forked(self.folder, None, toml=settings, env=self._env, args=app)
                )
                stack.callback(self.sidecars[-1].close)
                await asyncio.to_thread(self.sidecars[-1].start)
            await self.until(lambda: is_listening(self.agent_port))
            await self.proxy.start()
            stack.push_async_callback(self.proxy.stop)
            yield self

    def start_caller(self, *arguments):
        env = environment(self.sidecars[0].env)
        self.caller = multiprocessing.get_context("forkserver").Process(
            target=program.main, args=(self.folder, env, *arguments)
        )
        self.caller.start()

    def kill_caller(self):
        if self.caller:
            self.caller.kill()
            self.caller.join()
            assert self.caller.exitcode in (0, -signal.SIGKILL), self._log("caller.log")

    async def caller_ends(self):
        await self.until(lambda: self.caller.exitcode is not None)
        assert self.caller.exitcode == 0, self._log("caller.log")

    def kill_and_restart(self, sidecar):
        assert sidecar.stop(signal.SIGKILL) == -signal.SIGKILL, sidecar.output[-2000:]
        sidecar.start(wait=False)

    async def command(self, *arguments):
        done = await asyncio.to_thread(forked_cli, *arguments, cwd=self.folder, env=self._env)
        assert done.returncode == 0, done.stderr
        return done.stdout

    async def until(self, condition, about=lambda: ""):
        """Fail once `about()`, which describes what is missing, has stayed the same for long."""
        loop, last = asyncio.get_running_loop(), None
        while not await asyncio.to_thread(condition):
            assert self.agent.poll() is None, self._log("agent.log")
            for sidecar in self.sidecars:
                assert sidecar.running, sidecar.output[-2000:]
            if (now := await asyncio.to_thread(about)) != last:
                last, changed_at = now, loop.time()
            assert loop.time() < changed_at + _PATIENCE, f"no progress: {last}"
            await asyncio.sleep(0.1)

    def _log(self, name):
        return (self.folder / name).read_text()[-2000:]

    def _unfinished(self):
        """What the sidecar has yet to do, by the ledger and the agent's own record."""
        worked = set(noted(self.folder, "work"))
        sends = rows(
            self.ledger,
            "SELECT source, name, state, reported FROM ledger_sends WHERE state <> 'sent'",
        )
        left = Counter(
            (source, state)
            for source, name, state, reported in sends
            if state in ("queued", "sending")
            or (state == "unsure" and not reported)
            or (state == "unsure" and source not in ("pushes", "neither") and name in worked)
        )
        [(left["tasks"],)] = rows(self.ledger, "SELECT count(*) FROM ledger_tasks WHERE stage = 0")
        [(left["batches"],)] = rows(
            self.ledger, "SELECT count(*) FROM ledger_batches WHERE done_at IS NULL"
        )
        left["runs"] = not is_settled(self.ledger)
        return +left

    async def audit(self, prompts):
        """Wait for the end, assert the promises, and return what happened."""
        while True:
            await self.until(
                lambda: not (self.proxy.faults_under_way or self._unfinished()), self._unfinished
            )
            for sidecar in self.sidecars:
                await asyncio.to_thread(sidecar.wait_until_up)
                assert await asyncio.to_thread(sidecar.stop) == 0
                assert not (errors := sidecar.events("background.failed")), errors[0]
            if not await asyncio.to_thread(self._unfinished):
                break
            for sidecar in self.sidecars:  # a late push has brought more work
                sidecar.start(wait=False)
        listed = json.loads(
            await self.command("sends", "--state=unsure", "--limit=100000", "--json")
        )
        return await asyncio.to_thread(self._check, set(prompts), {each["ref"] for each in listed})

    def effects(self, kind):
        return rows(self.ledger, f"SELECT name, detail FROM effects WHERE kind = '{kind}'")

    def _check(self, prompts, unsure):
        worked = Counter(noted(self.folder, "work"))
        twice = [prompt for prompt, starts in worked.items() if starts > 1]
        assert not twice, f"work started twice: {twice}"
        states = dict(rows(self.ledger, "SELECT ref, state FROM ledger_sends"))
        expected = {prompt: "unsure" if prompt in unsure else "sent" for prompt in prompts}
        assert states == expected, f"lost or left over: {states.items() ^ expected.items()}"
        handled = Counter(self.effects("result"))
        expected = Counter((prompt, f"echo: {prompt}") for prompt in prompts - unsure)
        assert handled == expected, f"lost {expected - handled}, extra {handled - expected}"
        reported = Counter(name for name, _ in self.effects("failure"))
        assert max(reported.values(), default=1) == 1, f"reported twice: {reported.most_common(3)}"
        untold = unsure - reported.keys() - set(noted(self.folder, "told-unsure"))
        assert not untold, f"nobody was told of {untold}"
        assert not (unsure and self.kinds == ("guarded",)), f"unsure behind the guard: {unsure}"
        result = Counter({"sends": len(prompts), "results handled": len(handled)})
        for prompt in sorted(unsure):
            started = "started" if prompt in worked else "not started"
            result[f"unsure, {started} ({prompt.split('/')[0]})"] += 1
        return result


async def many_prompts(folder, count, cluster=None, *, as_batch, down_for=20, settings=""):
    """The agent takes 20 tasks at once and is down for a while, and a sidecar is killed twice.

    On PostgreSQL there are two replicas. Without `as_batch`, the prompts are enqueued one by one.
    """
    ledger = cluster.create_database() if cluster else folder / "receiver.db"
    kind = "pushes-and-lists" if cluster else "streams"
    stand, prompts = Stand(folder, ledger, (kind,)), [f"{kind}/enqueue/{n}" for n in range(count)]

    async def progress(share):
        def started():  # a kill leaves sends unsure that have not reached the agent
            unsure = rows(ledger, "SELECT ref FROM ledger_sends WHERE state = 'unsure'")
            return len({*noted(folder, "work"), *(ref for (ref,) in unsure)})

        await stand.until(lambda: started() >= share * count, started)

    async with stand.running(
        limit=20, seconds=0.3, replicas=2 if cluster else 1, settings=settings
    ):
        if as_batch:
            lines = (json.dumps({"ref": each, "content": each}) + "\n" for each in prompts)
            (folder / "prompts.jsonl").write_text("".join(lines))
            await stand.command("send", "--batch=all", "--from=prompts.jsonl", "--source", kind)
        else:
            stand.start_caller(program.enqueue_all, kind, prompts)
        await progress(0.2)
        stand.kill_and_restart(stand.sidecars[0])  # which started first, and so makes the sends
        await progress(0.4)
        stand.agent.send_signal(signal.SIGSTOP)
        await stand.proxy.stop()
        await asyncio.sleep(down_for)
        stand.agent.send_signal(signal.SIGCONT)
        await stand.proxy.start()
        await progress(0.6)
        stand.kill_and_restart(stand.sidecars[-1])
        result = await stand.audit(prompts)
    batches = await asyncio.to_thread(stand.effects, "batch")
    assert [sum(json.loads(counts).values()) for _, counts in batches] == [count] * as_batch
    happened = {
        "answers with 429": len(noted(folder, "refusals")),
        "batch handler runs": len(batches),
    }
    return (
        Counter({"kill_the_sidecar": 2, "seconds that the agent was down": down_for} | happened)
        + result
    )


async def lose_answers(
    folder, faults, seed, cluster=None, *, kinds=UNGUARDED, if_unsure="hold", timeout=2
):
    """Inflict `faults`, a list of names, on the sends to each kind of agent in turn."""
    ledger = cluster.create_database() if cluster else folder / "receiver.db"
    stand, chance = Stand(folder, ledger, kinds), random.Random(seed)
    async with stand.running(
        limit=10**6,
        seconds=0.05,
        settings=f'send_timeout = "{timeout}s"\nsend_wait = "0.3s"\nreconcile_after = "2s"',
        source_settings=f'if_unsure = "{if_unsure}"',
    ):
        sources = kinds * (3 // len(kinds))
        stand.start_caller(program.keep_sending, sources)
        for number, fault in enumerate(faults):
            kind = kinds[number % len(kinds)]
            if not fault.startswith("kill"):
                await stand.proxy.next_send(f'"{kind}/', fault)
                continue
            # Around a call of the process that is killed: before its answer, or just after.
            way = "send" if fault == "kill_the_caller" else "enqueue"
            await stand.proxy.next_send(f'"{kind}/{way}/')
            await asyncio.sleep(chance.uniform(0, 0.02))
            if fault == "kill_the_caller":
                stand.kill_caller()
                stand.start_caller(program.keep_sending, sources)
            else:
                stand.kill_and_restart(stand.sidecars[0])
        (folder / "stop").touch()
        await stand.caller_ends()
        return Counter(faults) + await stand.audit(noted(folder, "begun"))
