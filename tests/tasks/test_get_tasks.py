"""Selecting tasks by their labels, a page at a time."""

import asyncio

import pytest

from receiver import InvalidPayload, Receiver
from receiver.ledger.tasks.labels import TaskLabels
from tests.opened import open_app
from tests.support import message, snapshot, status


async def test_a_label_that_is_none_matches_the_tasks_without_one(ledger_url):
    app = Receiver()
    async with open_app(app, ledger_url, dispatch=False) as r:
        labels = {"both": ("r", "t"), "ref": ("r", None), "topic": (None, "t"), "none": ()}
        for name, values in labels.items():
            await r.push(status(name), labels=TaskLabels(*values, account=name))

        async def found(**filters):
            return [task.account for task in await app.get_tasks(**filters)]

        assert await found() == await found(state=None, source=None) == list(labels)
        assert await found(ref=None) == ["topic", "none"]
        assert await found(topic=None) == ["ref", "none"]
        assert await found(ref=None, topic=None) == ["none"]
        assert await found(ref=None, topic="t") == ["topic"]
        assert await found(ref="r", topic=None) == ["ref"]
        assert await found(ref="r", topic="t") == ["both"]
        assert await found(ref="r") == ["both", "ref"]


async def test_pages_give_each_task_once_and_as_it_is_loaded_alone(ledger_url, monkeypatch):
    monkeypatch.setattr("receiver.results._TASKS_AT_ONCE", 3)
    app = Receiver()
    async with open_app(app, ledger_url, dispatch=False) as r:
        for n in range(20):
            said = message(f"m{n}", f"text {n}")["message"]
            payload = snapshot(f"t{n}", "failed" if n % 2 else "completed", history=[said])
            payload["task"]["metadata"] = {"n": n}
            await r.push(payload, labels=TaskLabels(ref="r", topic="t"))
        alone = await asyncio.gather(*(app.get_task(f"t{n}") for n in range(1, 20, 2)))
        for filters in ({}, {"ref": "r"}, {"topic": "t"}):
            pages, last = [], None
            while page := await app.get_tasks(**filters, state="failed", limit=4, after=last):
                pages.append(page)
                last = page[-1]
            assert pages == [alone[:4], alone[4:8], alone[8:]]
        assert [task.text for task in await app.get_tasks(after="t17")] == ["text 18", "text 19"]
        for wrong in ({"limit": 0}, {"limit": "5"}, {"after": "unknown"}, {"after": 5}):
            with pytest.raises(InvalidPayload, match=next(iter(wrong))):
                await app.get_tasks(**wrong)
