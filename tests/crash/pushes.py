"""Random faults of a sidecar and its database, while pushes arrive."""

import asyncio
import fcntl
import os
import random
import signal
from collections import Counter
from contextlib import suppress

import psutil

from tests.server.audit import audit, recorded, settled
from tests.server.forked import Forked
from tests.server.load import Load
from tests.support import until

WITNESS = {
    "args": ["--app", "tests.server.audited_app:app"],
    # Without cached bytecode, each of the many workers would compile the whole package.
    "env": {"RECEIVER_LOG_LEVEL": "warning", "PYTHONDONTWRITEBYTECODE": None},
}
# How often each fault comes, by the name of its method. The slow ones are rare.
WEIGHTS = {
    "kill_a_worker": 40,
    "kill_the_sidecar": 20,
    "kill_the_sidecar_while_it_starts": 10,
    "reload": 15,
    "reload_broken_settings": 7,
    "restart": 5,
    "stop_the_database": 3,
}
_PATIENCE = 120


class Faults:
    """Each method inflicts one fault, and undoes what the product cannot undo by itself."""

    def __init__(self, sidecar, load, chance, cluster):
        self._sidecar = sidecar
        self._load = load
        self._chance = chance
        self._cluster = cluster
        self._trace = sidecar.folder / "trace.jsonl"
        self._trace.touch()

    async def wait_until_busy(self):
        """Until pushes are being answered and handlers are running, and a moment longer."""
        answers, size = self._load.answers, self._trace.stat().st_size

        def is_busy():
            assert self._sidecar.running, self._sidecar.output[-2000:]
            return self._load.answers > answers + 3 and self._trace.stat().st_size > size

        await until(is_busy, _PATIENCE)
        await asyncio.sleep(self._chance.uniform(0, 0.1))

    async def kill_a_worker(self):
        """Any worker: one that is ready, starting, draining or spare."""
        workers = await until(psutil.Process(self._sidecar.process.pid).children, _PATIENCE)
        with suppress(psutil.NoSuchProcess):
            self._chance.choice(workers).kill()

    async def kill_the_sidecar(self):
        await self._stop(signal.SIGKILL, -signal.SIGKILL)
        self._sidecar.start(wait=False)

    async def kill_the_sidecar_while_it_starts(self):
        await self.kill_the_sidecar()
        await asyncio.sleep(self._chance.uniform(0, 0.6))
        await self.kill_the_sidecar()

    async def reload(self):
        """The next fault may come before it has finished."""
        self._sidecar.process.send_signal(signal.SIGHUP)
        await asyncio.sleep(self._chance.uniform(0, 0.6))

    async def reload_broken_settings(self):
        settings = self._sidecar.folder / "receiver.toml"
        settings.write_text("no such setting")
        with (self._sidecar.folder / f"sidecar-{self._sidecar.port}.log").open() as log:
            start = log.seek(0, os.SEEK_END)
            self._sidecar.process.send_signal(signal.SIGHUP)
            await until(lambda: log.seek(start) >= 0 and "not valid TOML" in log.read(), _PATIENCE)
        settings.write_text("")

    async def restart(self):
        await self._stop(signal.SIGTERM, 0)
        self._sidecar.start(wait=False)

    async def stop_the_database(self):
        """Until a push is spooled. Half of the time, the sidecar is killed in the outage too."""
        spooled = len(self._load.spooled)

        async def during_the_outage():
            await until(lambda: len(self._load.spooled) > spooled, _PATIENCE)
            if self._chance.random() < 0.5:
                await self._stop(signal.SIGKILL, -signal.SIGKILL)

        if self._cluster:
            await asyncio.to_thread(self._cluster.stop, self._chance.choice(["fast", "immediate"]))
            await during_the_outage()
            await asyncio.to_thread(self._cluster.start)
        else:  # SQLite has no server, so another program keeps its write lock
            with (self._sidecar.folder / "receiver.db-write.lock").open("ab") as lock:
                await asyncio.to_thread(fcntl.flock, lock, fcntl.LOCK_EX)
                await during_the_outage()
        if not self._sidecar.running:
            self._sidecar.start(wait=False)

    async def _stop(self, how, expected_code):
        code = await asyncio.to_thread(self._sidecar.stop, how)
        assert code == expected_code, self._sidecar.output[-2000:]


async def crash(folder, faults, seed, cluster=None):
    """Inflict `faults`, a list of names. The ledger is in `cluster`, or else SQLite."""
    ledger = cluster.create_database() if cluster else folder / "receiver.db"
    sidecar = Forked(folder, None, toml="", ledger=ledger, **WITNESS)
    load = Load([sidecar.port], seed, pause=0.04)
    inflict = Faults(sidecar, load, random.Random(seed), cluster)
    try:
        async with load.running():
            sidecar.start(wait=False)
            for name in faults:
                await inflict.wait_until_busy()
                await getattr(inflict, name)()
            await inflict.wait_until_busy()
        await recorded(ledger, load)
        await settled(ledger, 60 + len(faults))
        assert sidecar.stop() == 0
    finally:
        sidecar.close()
    assert not (left := _processes_in(folder)), f"left behind: {left}"
    return Counter(faults) | Counter(await asyncio.to_thread(audit, ledger, folder, load))


def _processes_in(folder):
    here = str(folder.resolve())
    return [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == here]
