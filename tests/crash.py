"""Kill a sidecar at random moments under load, then audit: python -m tests.crash KILLS [SEED]."""

import asyncio
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.server.audit import audit, settled
from tests.server.forked import Forked
from tests.server.load import Load
from tests.support import until

WITNESS = {
    "args": ["--app", "tests.server.audited_app:app"],
    "env": {"RECEIVER_LOG_LEVEL": "warning"},
}


async def crash(folder, kills, seed, progress=lambda done: None):
    chance = random.Random(seed)
    ledger = folder / "receiver.db"
    sidecar = Forked(folder, None, ledger=ledger, **WITNESS)
    load = Load([sidecar.port], seed)

    def answers():
        assert sidecar.running, sidecar.output[-2000:]
        return load.codes[200] + load.codes[202]

    try:
        async with load.running():
            for done in range(1, kills + 1):
                sidecar.start(wait=False)
                if done % 10 != 5:  # the others fall into the start and its recovery
                    await until(lambda before=answers(): answers() > before + 3, 120)  # noqa: B008
                await asyncio.sleep(chance.uniform(0, 0.2))
                assert sidecar.stop(signal.SIGKILL) == -signal.SIGKILL, sidecar.output[-2000:]
                progress(done)
            sidecar.start(wait=False)
        await settled(ledger, 60 + kills)
        assert sidecar.stop() == 0
    finally:
        sidecar.close()
    return {"kills": kills} | audit(ledger, folder, load)


def main(kills=1000, seed=None):
    seed = random.randrange(10**6) if seed is None else seed
    started = time.monotonic()

    def progress(done):
        if done % 50 == 0:
            print(f"{done} kills, {time.monotonic() - started:.0f} s", file=sys.stderr)

    print(f"seed {seed}", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="receiver-crash-") as folder:
        result = asyncio.run(crash(Path(folder), kills, seed, progress))
    for name, count in (result | {"seconds": round(time.monotonic() - started)}).items():
        print(f"{name:24}{count:>10,}")
    print("Nothing was lost, repeated or out of order, and the file is whole.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
