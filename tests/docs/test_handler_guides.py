"""The code of the how-to pages on effects and limits does what they say."""

import sqlite3
from contextlib import closing

import pytest

from receiver.testing import Harness, status_update
from tests.docs.pages import examples
from tests.support import ROOT


def app_of(page, number=0, **replaced):
    names = {}
    exec(examples(ROOT / "docs" / "how-to" / page, "python")[number], names)
    names.update(replaced)
    return names["app"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


async def test_a_run_that_is_repeated_credits_once():
    with closing(sqlite3.connect("shop.db")) as shop:
        shop.execute("CREATE TABLE done (key TEXT PRIMARY KEY)")
        shop.execute("CREATE TABLE account AS SELECT 0 AS credits")
        for _ in range(2):  # the second ledger knows nothing of the first success
            async with Harness(app_of("write-an-effect-once.md")) as harness:
                await harness.push(status_update("completed"))
        assert shop.execute("SELECT credits FROM account").fetchall() == [(1,)]


async def test_a_redelivery_writes_no_second_invoice():
    async with Harness(app_of("write-an-effect-once.md", 1)) as harness:
        for _ in range(2):
            await harness.push(status_update("completed", task_id="t1"))
        assert harness.query("SELECT task FROM invoices") == [("t1",)]


async def test_a_page_that_fails_is_held_and_not_repeated():
    pages = []

    def pager(*words):
        pages.append(words)
        raise TimeoutError

    app = app_of("write-an-effect-once.md", 2, print=pager)
    async with Harness(app, raise_errors=False) as harness:
        for _ in range(2):
            await harness.push(status_update("failed"))
        await harness.advance(3600)
        assert ([run.state for run in await harness.runs()], len(pages)) == (["held"], 1)


async def test_billing_keeps_its_rate_and_its_failure_raises_an_alert():
    lines = []
    app = app_of("limit-and-pause.md", print=lambda *words: lines.append(" ".join(map(str, words))))
    async with Harness(app, raise_errors=False) as harness:
        for answer in ("1", "2", "three"):
            await harness.push(status_update("completed", answer, task_id=answer))
        assert lines == ["billed 1"]
        await harness.advance(60)
    assert lines == ["billed 1", "billed 2", "bill is failed on three"]
