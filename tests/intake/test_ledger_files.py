"""A spool and a generated token stay with their own ledger."""

from contextlib import chdir
from pathlib import Path

import pytest

from receiver import Receiver
from receiver.intake import spool_file
from receiver.ledger.deliveries.lookups import Lookups
from receiver.protocol.digest import task_key
from receiver.settings import Settings, Source, source_tokens
from tests.intake.embedded import embedded
from tests.server.forked import Forked
from tests.support import TOKEN, artifact, status, until

GENERATED = {"default": Source()}


@pytest.fixture(autouse=True)
def one_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def other_url(postgres, postgres_url):
    return postgres.create_database()


async def leave_spooled(*payloads, **settings):
    async with embedded(**settings) as app:
        app.mode = "down"
        await app.spool(*payloads)
    return app.settings.spool_path


async def recorded(*task_ids, **settings):
    """Those of the tasks that the ledger has, once it has recorded their spooled pushes."""
    async with embedded(**settings) as app:
        for task_id in task_ids:
            await app.intake.record_spooled(task_key("default", task_id))
        return [each for each in task_ids if await app.ledger.tasks.load("default", each)]


async def generated_token(ledger):
    async with embedded(ledger=ledger, sources=GENERATED) as app:
        return source_tokens(app.settings, "default")[0]


async def as_served_by_0_2(ledger):
    """What the migration does to a ledger that is not new. tests/released migrates real ones."""
    async with embedded(ledger=ledger) as app:
        await Lookups(app.ledger.db).add_name("receiver")
        return await app.ledger.tokens.issue("default")


@pytest.mark.parametrize("spool", [None, "named-in-the-settings"])
async def test_two_ledgers_in_one_folder_keep_their_pushes_apart(postgres_url, other_url, spool):
    await leave_spooled(status("a"), ledger=postgres_url, spool=spool)
    assert await recorded("a", ledger=other_url, spool=spool) == []
    assert await recorded("a", ledger=postgres_url, spool=spool) == ["a"]
    await leave_spooled(status("b"), ledger=other_url, spool=spool)
    assert await recorded("b", ledger=other_url, spool=spool) == ["b"]


async def test_two_sqlite_ledgers_do_not_mix_in_one_spool(capsys):
    await leave_spooled(status("a"), ledger="a.db", spool="spool")
    assert await recorded("a", ledger="b.db", spool="spool") == []
    assert "pushes of another ledger" in capsys.readouterr().err
    assert await recorded("a", ledger="a.db", spool="spool") == ["a"]


async def test_two_ledgers_in_one_folder_get_different_tokens(postgres_url, other_url):
    first = await generated_token(postgres_url)
    assert await generated_token(other_url) != first
    assert await generated_token(postgres_url) == first


async def token_of_another_machine(ledger, folder):
    Path(folder).mkdir()
    with chdir(folder):
        return (await Receiver(ledger).push_config())["token"]


async def test_a_replica_accepts_the_tokens_that_the_others_generated(postgres_url, other_url):
    async with embedded(ledger=postgres_url, sources=GENERATED | {"b": Source()}) as app:
        known, unseen = [await token_of_another_machine(postgres_url, name) for name in "ab"]
        foreign = await token_of_another_machine(other_url, "c")
        for task in ("one", "two"):
            assert (await app.push(status(task), known)).status_code == 202
        assert (await app.push(status(), known, source="b")).status_code == 401
        assert (await app.push(status(), foreign)).status_code == 401

        app.mode = "down"
        tokens = {"known": known, "unseen": unseen, "foreign": foreign}
        for task, token in tokens.items():
            await app.spool(status(task), token=token)
        await app.recover()
        assert [t for t in tokens if await app.ledger.tasks.load("default", t)] == [*tokens][:2]

    async with embedded(ledger=postgres_url) as app:  # with a token of the user's own
        assert (await app.push(status(), known)).status_code == 401


def test_a_sidecar_shares_the_token_that_it_generates(postgres_url, tmp_path):
    options = {"ledger": postgres_url, "env": {"RECEIVER_TOKEN": None}, "args": ["--workers", 0]}
    with Forked(tmp_path / "a", **options) as first, Forked(tmp_path / "b", **options) as second:
        (path,) = second.folder.glob("*.token")
        assert first.push(status(), token=path.read_text().strip()).status_code == 202


@pytest.mark.parametrize("spool", [None, "named-in-the-settings"])
async def test_a_ledger_at_a_new_address_keeps_its_spool_and_token(postgres_url, spool):
    token = await generated_token(postgres_url)
    await leave_spooled(status("a"), ledger=postgres_url, spool=spool)
    moved = postgres_url.replace("127.0.0.1", "localhost")
    assert await recorded("a", ledger=moved, spool=spool) == ["a"]
    assert await generated_token(moved) == token


async def test_a_copy_in_use_beside_its_original_leaves_that_ones_spool(postgres, postgres_url):
    await recorded(ledger=postgres_url)
    server, _, name = postgres_url.rpartition("/")
    postgres.sql(f"{server}/postgres", f"CREATE DATABASE {name}_copy TEMPLATE {name}")
    await recorded(ledger=f"{postgres_url}_copy")
    await leave_spooled(status("a"), ledger=postgres_url)
    assert await recorded("a", ledger=f"{postgres_url}_copy") == []


async def test_the_files_of_0_2_go_only_to_a_ledger_that_may_own_them(postgres, postgres_url):
    old, new = postgres.create_database(), postgres.create_database()
    token = await as_served_by_0_2(postgres_url)
    async with embedded(ledger=postgres_url) as app:
        assert (await app.push(status("a", "working"), token)).status_code == 202
        app.mode = "down"
        await app.spool(artifact("a"), token=token)
        await app.spool(status("anyones"), token=TOKEN)
    app.settings.spool_path.rename("receiver.spool")
    Path("receiver.token").write_text("held-by-agents\n")

    assert await recorded("a", "anyones", ledger=new) == []
    assert await generated_token(new) != "held-by-agents"
    await as_served_by_0_2(old)
    assert await recorded("a", "anyones", ledger=old) == ["anyones"]
    async with embedded(ledger=postgres_url) as app:
        app.intake.watch_spool()
        await until(lambda: not spool_file.has_entries(str(app.settings.spool_path)))
        assert await app.text("a") == "text"
    assert not spool_file.has_entries("receiver.spool")
    assert await generated_token(postgres_url) == "held-by-agents"


@pytest.mark.parametrize(
    ("url", "env", "is_same"),
    [
        ("postgres://other:new%40password@db/shop?sslmode=require", {}, True),
        ("postgresql://?host=db&dbname=shop", {}, True),
        ("postgresql://", {"PGHOST": "db", "PGDATABASE": "shop"}, True),
        ("postgresql://shop@db", {}, True),
        ("postgresql://db/Shop", {}, False),
        ("postgresql://db2/shop", {}, False),
        ("postgresql://db:5433/shop", {}, False),
        ("postgresql://db/shop", {"PGPORT": "5433"}, False),
        ("postgresql://db/..%2Fshop", {}, False),
    ],
)
def test_only_the_address_names_a_ledger(monkeypatch, url, env, is_same):
    usual = Settings(ledger="postgresql://me:secret@db/shop").spool_path
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    path = Settings(ledger=url).spool_path
    assert (path == usual, path.parent) == (is_same, Path())


async def test_migrate_does_not_leave_spooled_pushes_behind(postgres_url, project):
    await leave_spooled(status(), ledger="receiver.db")
    assert "receiver.db.spool" in project.run("migrate", "--to", postgres_url, code=2).stderr
