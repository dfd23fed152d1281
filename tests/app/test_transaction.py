"""Enqueueing in the caller's own PostgreSQL transaction, by SQL and by `connection=`."""

import asyncio
import json
from contextlib import asynccontextmanager
from functools import partial

import psycopg
import pytest
from psycopg.rows import dict_row
from psycopg.types.json import Jsonb

from receiver import InvalidPayload, KeyConflict, Part, Receiver, ReceiverError, SetupError
from receiver.admin.api import SendRequest
from receiver.agents.enqueued import take_enqueued
from receiver.db.text import to_stored
from receiver.ledger.sends.model import send_key
from receiver.settings import Settings, Source
from receiver.testing import Harness
from tests.opened import Opened
from tests.ports import free_port

ENQUEUE = "select a2a_receiver.enqueue(%s)"


class Shop:
    """An open app whose agent is never called, and a caller's connection to its database."""

    def __init__(self, app, components, connection):
        self.app, self.components, self.connection = app, components, connection
        self.sends = components.ledger.sends

    def enqueue(self, **document):
        self.connection.execute(ENQUEUE, [json.dumps(document)])

    async def take(self):
        while await take_enqueued(self.components.settings, self.components.ledger, "default"):
            pass

    def stored(self):
        query = "select name, state from a2a_receiver.ledger_sends order by number"
        return self.connection.execute(query).fetchall()

    async def failures(self):
        await Opened(self.components).drain()
        return self.app.failures


@asynccontextmanager
async def open_shop(url, **sources):
    app, agent = Receiver(), Source(agent=f"http://127.0.0.1:{free_port()}")
    app.failures = []
    app.on_send_failure(name="note")(lambda send: app.failures.append(send))
    settings = Settings(ledger=url, sources={"default": agent, **sources}, max_body_bytes=10_000)
    async with app._open(settings, dispatch=True) as components:
        with psycopg.connect(url, autocommit=True) as connection:
            yield Shop(app, components, connection)


@pytest.fixture
async def shop(postgres_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with open_shop(postgres_url) as shop:
        yield shop


async def test_only_what_is_committed_becomes_a_send(shop):
    with shop.connection.transaction():
        shop.enqueue(content="Kept", key="kept")
        with shop.connection.transaction(force_rollback=True):
            shop.enqueue(content="Dropped", key="dropped")
        await shop.take()
        assert shop.stored() == []
    await asyncio.gather(shop.take(), shop.take())  # as two replicas would
    assert shop.stored() == [("kept", "queued")]
    assert shop.connection.execute("table a2a_receiver.ledger_enqueued").fetchall() == []


async def test_a_document_is_the_same_send_as_a_call_with_its_fields(shop):
    text = "a\\u0000 \\ \x00 \ud800 \udc00 \U0001f600 '%s"
    fields = {
        **dict.fromkeys(["key", "ref", "topic", "context_id"], text),
        **dict.fromkeys(["extensions", "reference_task_ids", "accepted_output_modes"], ("urn:a",)),
        "source": "default",
        "account": "acme",
        "deadline": 600,
        "metadata": {"big": 2**70, "float": 1.0},
    }
    content = [text, {"data": {"id": 7}}, {"raw": "AAE=", "filename": "a.bin"}]
    assert {*fields, "content", "queue"} >= set(SendRequest.__struct_fields__)
    shop.enqueue(content=content, queue=True, **fields)
    query = "select e.name = %s from a2a_receiver.ledger_enqueued e"
    assert shop.connection.execute(query, [to_stored("name", text)]).fetchall() == [(True,)]
    await shop.take()
    await shop.app.enqueue(content, **fields)
    assert len(shop.stored()) == 1
    send = await shop.sends.get(send_key("default", text))
    assert (send.ref, send.state) == (text, "queued")
    assert send.deadline_at - shop.components.clock.now() == pytest.approx(600, abs=60)


async def test_it_takes_text_json_and_jsonb_from_a_role_with_two_grants(shop, postgres_url):
    execute, role = shop.connection.execute, "web_" + postgres_url.rpartition("/")[2]
    execute(f"create role {role}; grant usage on schema a2a_receiver to {role}; set role {role}")
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        shop.enqueue(content="Hi", key="not allowed")
    execute(f"reset role; grant execute on all functions in schema a2a_receiver to {role}")
    execute(f"set role {role}; set search_path = ''; set standard_conforming_strings = off")
    execute("""select a2a_receiver.enqueue('{"content": "Hi", "key": "literal"}')""")
    execute("select a2a_receiver.enqueue(json_build_object('content', 'Hi', 'key', 'json'))")
    execute(ENQUEUE, [Jsonb({"content": "Hi\\", "key": "jsonb", "ref": None})])
    execute("reset role")
    await shop.take()
    assert shop.stored() == [("literal", "queued"), ("json", "queued"), ("jsonb", "queued")]


async def test_the_function_scans_no_table_although_it_was_empty_at_first(shop):
    shop.connection.execute("vacuum analyze")
    with shop.connection.transaction():
        query = "select sum(seq_scan) from pg_stat_xact_user_tables"
        before = shop.connection.execute(query).fetchone()
        shop.enqueue(content="Hi", key="k")
        assert shop.connection.execute(query).fetchone() == before


async def test_a_malformed_document_fails_in_the_callers_transaction(shop):
    good = {"content": "Hi", "key": "k"}
    for document, cause in [
        (None, "must be a JSON object"),
        ("[]", "must be a JSON object"),
        ('{"content": ', "invalid input syntax for type json"),
        ({"key": "k"}, "content must be a text"),
        ({"content": "Hi"}, "key must be a JSON string"),
        (good | {"content": []}, "one or more parts"),
        (good | {"content": [{"id": 7}]}, "each part"),
        (good | {"key": ""}, "key must not be empty"),
        (good | {"ref": 17}, "ref must be a JSON string"),
        (good | {"deadline": "1h"}, "deadline must be a JSON number"),
        (good | {"deadline": -1}, "seconds from now"),
        (good | {"source": "s" * 65}, "at most 64 characters"),
        (good | {"topik": "a"}, "no field 'topik'"),
    ]:
        text = json.dumps(document) if isinstance(document, dict) else document
        with pytest.raises(psycopg.DataError, match=cause):
            shop.connection.execute(ENQUEUE, [text])


async def test_a_reused_key_fails_there_too_until_its_send_is_refused(shop):
    shop.enqueue(content="Hi", key="k", deadline=0)
    for _ in ("before it is taken", "after"):
        shop.enqueue(content=[{"text": "Hi"}], key="k", source="default", deadline=0)
        with pytest.raises(psycopg.errors.UniqueViolation, match="different content"):
            shop.enqueue(content="Bye", key="k")
        await shop.take()
    assert shop.stored() == [("k", "queued")]
    await shop.sends.expire_due("default")
    shop.enqueue(content="Bye", key="k")
    await shop.take()
    assert (await shop.sends.request(send_key("default", "k"))).message["parts"] == [
        {"text": "Bye"}
    ]


async def test_what_is_found_wrong_later_is_a_refused_send_that_stops_no_other(shop, monkeypatch):
    monkeypatch.setattr("receiver.ledger.sends.enqueued._PATIENCE", 0)
    await shop.app.enqueue("First", key="reused")
    shop.enqueue(content="Second", key="reused", ref="order-1")
    shop.enqueue(content="Hi", key="misspelt", source="bilin")
    shop.enqueue(content="x" * 20_000, key="large")
    shop.enqueue(content=[{"raw": "?"}], key="base64")
    deep = '{"key": "deep", "ref": "order-2", "content": [{"data": %s}]}' % (
        "[" * 2000 + "]" * 2000
    )
    shop.connection.execute(ENQUEUE, [deep])
    shop.enqueue(content="Hi", key="good")
    await shop.take()
    assert [name for name, state in shop.stored() if state == "queued"] == ["reused", "good"]
    errors = {each.key: each.error for each in await shop.failures() if each.state == "refused"}
    causes = {
        "reused": "different content",
        "misspelt": "'bilin'",
        "large": "max_body_bytes",
        "base64": "base64",
        "deep": "nested deeper",
    }
    assert errors.keys() == causes.keys()
    assert (await shop.sends.get(send_key("default", "deep"))).ref == "order-2"
    assert [key for key, cause in causes.items() if cause not in errors[key]] == []
    assert await shop.sends.resend(await shop.sends.get(send_key("bilin", "misspelt")))


async def test_a_source_of_another_app_is_left_to_that_app(shop, monkeypatch):
    shop.enqueue(content="Hi", key="theirs", source="billing")
    await shop.take()
    assert shop.stored() == []
    await shop.components.ledger.following.note_health("billing", "down")  # as that app has
    monkeypatch.setattr("receiver.ledger.sends.enqueued._PATIENCE", 0)
    await shop.take()
    assert shop.stored() == [("theirs", "queued")]


async def test_a_row_from_before_a_restore_is_unsure(shop):
    shop.enqueue(content="Hi", key="in the backup")
    mark = "update a2a_receiver.ledger_mark set restored_at = extract(epoch from now())"
    shop.connection.execute(mark)
    shop.enqueue(content="Hi", key="new")
    await shop.take()
    assert shop.stored() == [("in the backup", "unsure"), ("new", "queued")]


async def test_a_connections_transaction_survives_a_refusal(shop, postgres_url):
    def call():
        with psycopg.connect(postgres_url, row_factory=dict_row) as connection:
            enqueue = partial(shop.app.sync.enqueue, connection=connection)
            sent = enqueue(content, key="new", ref="order-1")
            for key in ("new", "old"):
                with pytest.raises(KeyConflict, match=key):
                    enqueue("Other", key=key)
            with pytest.raises(InvalidPayload, match="deadline"):
                enqueue("Hi", key="k", deadline=-1)
            with pytest.raises(ReceiverError, match="not been committed"):
                shop.app.sync.wait(sent)
        shop.app.sync.cancel(sent)  # which finds it, although no scheduler has taken it

    content = ["Look", Part(raw=b"\x00\xff", filename="a.bin")]
    await shop.app.enqueue("Hi", key="old")
    await asyncio.to_thread(call)
    await shop.app.enqueue(content, key="new", ref="order-1")
    assert shop.stored() == [("old", "queued"), ("new", "discarded")]


async def test_another_database_is_refused(shop, postgres, tmp_path):
    def enqueue(app, connection):
        return asyncio.to_thread(app.sync.enqueue, "Hi", key="k", connection=connection)

    async with open_shop(postgres.create_database()) as other:  # which has the function too
        with pytest.raises(SetupError, match=r"another database.*transaction\.on_commit"):
            await enqueue(shop.app, other.connection)
    app = Receiver()
    async with app._open(Settings(ledger=str(tmp_path / "a.db"))):
        with pytest.raises(SetupError, match=r"SQLite.*transaction\.on_commit"):
            await enqueue(app, shop.connection)
    with pytest.raises(SetupError, match="not str"):
        await enqueue(shop.app, "default")


def test_a_harness_sends_what_a_psycopg_connection_commits(postgres_url):
    app = Receiver()
    with Harness(app) as harness:
        with psycopg.connect(postgres_url) as connection:
            app.sync.enqueue("Dropped", key="1", connection=connection)
            connection.rollback()
            app.sync.enqueue("Kept", key="2", connection=connection)
        harness.sync.drain()
    assert [call.text for call in harness.sent] == ["Kept"]
