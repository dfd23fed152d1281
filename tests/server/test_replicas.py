"""Several sidecars on one PostgreSQL ledger."""

import asyncio
import random
import signal

import pytest

from tests.crash.pushes import WITNESS
from tests.server.audit import audit, notes, recorded, rows, run_states, settled
from tests.server.load import Load
from tests.support import NO_HANDLERS, eventually, status, until

WAITS = """
    import os, time
    from receiver import Receiver

    app = Receiver(schema="CREATE TABLE IF NOT EXISTS effects (attempt INT)")

    @app.on_status()
    def work(update, run):
        with open("ran", "a") as ran:
            ran.write(f"{update.task_id} {run.attempt} {os.getppid()}\\n")
        while not os.path.exists(f"go {run.attempt}"):
            time.sleep(0.01)
        run.write_on_success("INSERT INTO effects VALUES ($1)", [run.attempt])
"""


@pytest.fixture
def replicas(forked, postgres_url):
    """They start at the same moment, on an empty database."""

    def start(count, handlers=None, **options):
        first = forked(handlers, ledger=postgres_url, wait=False, **options)
        options.pop("toml", None)
        others = [forked(None, ledger=postgres_url, wait=False, **options) for _ in range(1, count)]
        for replica in (first, *others):
            replica.wait_until_up()
        return [first, *others]

    return start


async def more_answers(load, count):
    goal = len(load.answered) + count
    await until(lambda: len(load.answered) >= goal, 60)


async def test_three_replicas_get_every_delivery_and_each_update_runs_once(
    replicas, postgres_url, tmp_path
):
    three = replicas(3, **WITNESS)
    load = Load([replica.port for replica in three])
    pids = {replica.process.pid for replica in three}
    async with load.running():
        await more_answers(load, 150)
        # Nothing shares out the runs: a replica gets one by being first.
        await until(lambda: {note.pid for note in notes(tmp_path)} == pids)
    await settled(postgres_url)

    result = await asyncio.to_thread(audit, postgres_url, tmp_path, load)
    assert (result["attempts interrupted"], result["runs held"]) == (0, 0)
    assert load.codes.keys() == {200, 202}
    assert load.codes[202] == result["updates"]
    assert {note.pid for note in notes(tmp_path)} == pids


async def test_replicas_and_postgresql_crash_under_load(replicas, postgres, postgres_url, tmp_path):
    chance = random.Random(1)
    three = replicas(3, **WITNESS)
    load = Load([replica.port for replica in three])
    async with load.running():
        for turn in range(3):
            await more_answers(load, chance.randint(20, 60))
            victim = three[turn]
            assert victim.stop(signal.SIGKILL) == -signal.SIGKILL
            await asyncio.to_thread(victim.start)
            if turn == 1:
                await asyncio.to_thread(postgres.restart, "immediate")
    await recorded(postgres_url, load)
    await settled(postgres_url)

    result = await asyncio.to_thread(audit, postgres_url, tmp_path, load)
    assert result["attempts interrupted"] > 0
    assert load.codes["spooled"] > 0
    assert [replica.stop() for replica in three] == [0, 0, 0]


def test_a_dead_replicas_runs_resume_on_another(replicas, postgres_url, tmp_path):
    (dead,) = replicas(1, WAITS)
    for task in "abc":
        dead.push(status(task))
    eventually(lambda: len(dead.lines("ran")) == 3)
    (heir,) = replicas(1)
    (tmp_path / "go 2").touch()
    assert run_states(postgres_url) == {"running": 3}

    dead.kill()
    eventually(lambda: run_states(postgres_url) == {"succeeded": 3})
    assert sorted(heir.lines("ran")[3:]) == [f"{task} 2 {heir.process.pid}" for task in "abc"]


def test_a_restart_of_postgresql_repeats_no_handler(replicas, postgres, postgres_url, tmp_path):
    (lone,) = replicas(1, WAITS)
    for task in "abc":
        lone.push(status(task))
    eventually(lambda: len(lone.lines("ran")) == 3)
    postgres.restart()
    eventually(lambda: len(lone.events("dispatcher.leading")) == 2)
    (tmp_path / "go 1").touch()
    eventually(lambda: run_states(postgres_url) == {"succeeded": 3})
    assert rows(postgres_url, "SELECT * FROM effects") == [(1,)] * 3


def test_a_replica_that_lost_its_connection_cannot_commit_an_outcome(
    replicas, postgres, postgres_url, tmp_path
):
    (cut_off,) = replicas(1, WAITS)
    cut_off.push(status())
    eventually(lambda: cut_off.lines("ran"))
    cut_off.process.send_signal(signal.SIGSTOP)  # so that it hears nothing of what follows
    postgres.sql(
        postgres_url,
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
        " WHERE datname = current_database() AND pid <> pg_backend_pid()",
    )
    # As if the time that it has to come back were over.
    postgres.sql(postgres_url, "UPDATE a2a_receiver.ledger_dispatchers SET lock_number = NULL")
    (heir,) = replicas(1)
    eventually(lambda: f"t1 2 {heir.process.pid}" in heir.lines("ran"))

    (tmp_path / "go 1").touch()
    cut_off.process.send_signal(signal.SIGCONT)
    eventually(lambda: cut_off.events("run.abandoned"))
    assert run_states(postgres_url) == {"running": 1}
    assert rows(postgres_url, "SELECT * FROM effects") == []

    (tmp_path / "go 2").touch()
    eventually(lambda: run_states(postgres_url) == {"succeeded": 1})
    assert rows(postgres_url, "SELECT * FROM effects") == [(2,)]
    eventually(lambda: len(cut_off.events("dispatcher.leading")) == 2)
    assert cut_off.push(status()).status_code == 200


def test_replicas_that_start_together_make_the_tables_once(replicas, postgres_url):
    five = replicas(5, WAITS)
    assert rows(postgres_url, "SELECT count(*) FROM ledger_version") == [(1,)]
    assert [replica.push(status()).status_code for replica in five] == [202, 200, 200, 200, 200]


def test_a_rolling_deploy_can_add_a_handler(replicas, postgres_url):
    def release(*names):
        code = f"import os\n{NO_HANDLERS}"
        for name in names:
            code += f"""
@app.on_status()
async def {name}(update):
    with open("{name}", "a") as ran:
        ran.write(f"{{update.task_id}} {{os.getppid()}}\\n")
"""
        return code

    (old,) = replicas(1, release("known"))
    old.push(status("before"))
    (new,) = replicas(1, release("known", "added"))
    old.push(status("to-old"))
    new.push(status("to-new"))
    assert old.stop() == 0
    new.push(status("after"))

    eventually(lambda: run_states(postgres_url) == {"succeeded": 7})
    ran = sorted(line.split()[0] for line in new.lines("known"))
    assert ran == ["after", "before", "to-new", "to-old"]
    pid = new.process.pid
    assert sorted(new.lines("added")) == [f"{task} {pid}" for task in ("after", "to-new", "to-old")]


def test_one_replica_prunes_and_another_follows_it(replicas):
    three = replicas(3, NO_HANDLERS, toml='keep_payloads = "0.1s"')

    def pruned(replica):
        return sum(event["payloads"] for event in replica.events("ledger.pruned"))

    def prune(tasks):
        goal = sum(map(pruned, three)) + len(tasks)
        for task in tasks:
            next(replica for replica in three if replica.running).push(status(task))
        eventually(lambda: sum(map(pruned, three)) == goal)

    for tasks in ("ab", "cd"):
        prune(tasks)
    assert sorted(map(pruned, three)) == [0, 0, 4]
    max(three, key=pruned).kill()
    prune("e")
    assert sorted(map(pruned, three)) == [0, 1, 4]
