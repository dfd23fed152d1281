"""What pruning keeps, and that it keeps up."""

import asyncio

from receiver import Receiver, Reject, RetryLater
from receiver.ledger.runs import manual
from receiver.ledger.upkeep.retention import Pruned
from tests.ledger.model import DAY
from tests.opened import open_app
from tests.server.audit import rows
from tests.server.load import lifecycle
from tests.support import artifact, eventually, snapshot, status


def counting_app(seen):
    app = Receiver()

    @app.on_update()
    async def count(update):
        seen.append(update.id)

    return app


async def pruned(r):
    return await r.ledger.retention.prune(r.components.settings)


async def test_on_day_30_a_duplicate_is_still_one_although_its_payload_is_gone(ledger_url):
    seen = []
    traffic = [
        status("t1", "working", at=1),
        artifact("t1", "a secret, "),
        artifact("t1", "in two parts", append=True, last=True),
        status("t1", "completed", at=2),
    ]
    whole = snapshot("t1", "completed", at=2)
    parts = [{"text": "a secret, "}, {"text": "in two parts"}]
    whole["task"]["artifacts"] = [{"artifactId": "a", "parts": parts}]
    async with open_app(counting_app(seen), ledger_url) as r:
        ids = [(await r.handle(payload)).update for payload in traffic]
        await r.advance(30 * DAY)
        assert await pruned(r) == Pruned(payloads=1, tasks=0)
        for table in ("tasks", "facts", "updates", "details"):
            kept = await asyncio.to_thread(rows, ledger_url, f"SELECT * FROM ledger_{table}")
            assert "secret" not in repr(kept)

        for payload, update in zip([*traffic, whole], [*ids, ids[-1]], strict=True):
            answer = await r.handle(payload)
            assert (answer.result, answer.update) == ("duplicate", update)
            assert answer.outcome == "succeeded"
        assert seen == ids

        await r.advance(89 * DAY)  # counted from the last duplicate
        assert await pruned(r) == Pruned(payloads=0, tasks=0)
        await r.advance(2 * DAY)
        assert await pruned(r) == Pruned(payloads=0, tasks=1)
        assert (await r.handle(traffic[-1])).result == "accepted"
        assert seen == [*ids, ids[-1]]


async def test_a_task_is_kept_until_its_runs_have_succeeded_or_are_discarded(ledger_url):
    app = Receiver()

    @app.on_status("completed", max_attempts=1)
    async def usual(update):
        errors = {"failed": OSError(), "rejected": Reject("no"), "retrying": RetryLater(999 * DAY)}
        raise errors[update.task_id]

    @app.on_status("canceled", at_most_once=True)
    async def once():
        raise OSError

    async with open_app(app, ledger_url) as r:
        for task in ("failed", "rejected", "retrying"):
            await r.handle(status(task))
        await r.handle(status("held", "canceled"))
        await r.advance(365 * DAY)
        assert await pruned(r) == Pruned(payloads=0, tasks=0)
        assert await r.counts() == {"failed": 1, "rejected": 1, "retrying": 1, "held": 1}

        await r.ledger.manual.discard(manual.Selection(source="default"))
        assert await pruned(r) == Pruned(payloads=4, tasks=4)


async def test_a_jump_of_the_clock_prunes_only_what_was_nearly_due(ledger_url):
    async with open_app(Receiver(), ledger_url, dispatch=False) as r:

        async def after(days):
            r.components.clock.advance(days * DAY)
            return await r.ledger.retention.prune_unattended(r.components.settings)

        await r.push(status("older"))
        assert {await after(0.5) for _ in range(13)} == {Pruned(payloads=0, tasks=0)}
        await r.push(status("newer"))
        assert await after(100) == Pruned(payloads=1, tasks=0)
        assert await after(-100) == Pruned(payloads=0, tasks=0)
        assert not (await r.ledger.tasks.load("default", "newer")).pruned

        # A clock that was briefly far behind delays nothing.
        await after(-10_000)
        await after(10_000)
        assert [(await after(0.5)).payloads for _ in range(15)] == [0] * 14 + [1]


async def test_a_clock_that_stays_ahead_is_caught_up_with(tmp_path):
    async with open_app(Receiver(), str(tmp_path / "receiver.db"), dispatch=False) as r:
        await r.push(status())
        r.components.clock.advance(100 * DAY)  # before the ledger's first pruning
        found = []
        for _ in range(7):
            found.append(
                (await r.ledger.retention.prune_unattended(r.components.settings)).payloads
            )
            r.components.clock.advance(DAY / 2)
        assert found == [0] * 6 + [1]


async def test_the_file_stops_growing_under_steady_load(tmp_path):
    ledger, pages = tmp_path / "receiver.db", []
    periods = {"keep_payloads": 1.5 * DAY, "keep_keys": 3.5 * DAY}
    async with open_app(counting_app([]), str(ledger), **periods) as r:
        for day in range(16):
            tasks = [f"{day:02}-{n:03}" for n in range(60)]
            payloads = [payload for task in tasks for payload in lifecycle(task)]
            payloads += [status(f"{task}-unfinished", "working") for task in tasks[:20]]
            await asyncio.gather(
                *(r.push(each, sender_key=f"{day}-{n}") for n, each in enumerate(payloads))
            )
            await r.drain()
            await r.advance(DAY)
            await pruned(r)
            pages.append(rows(ledger, "PRAGMA page_count")[0][0])
        assert (tmp_path / "receiver.db-wal").stat().st_size < 32 * 2**20
    assert pages[3] > pages[0] * 1.5
    assert pages[-1] < pages[7] * 1.1


def test_a_sidecar_prunes_by_itself(forked, tmp_path):
    sidecar = forked(toml='keep_payloads = "0.1s"')
    assert sidecar.push(status()).status_code == 202
    eventually(lambda: sidecar.events("ledger.pruned"))
    assert rows(tmp_path / "receiver.db", "SELECT * FROM ledger_updates") == []
    assert sidecar.push(status()).status_code == 200
