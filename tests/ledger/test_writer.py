"""Group commit when `asyncio.run` ends, and so cancels every task at once."""

import asyncio

import pytest

from receiver import Receiver
from receiver.errors import CommitUnknown
from receiver.ledger.writer import Writer
from tests.opened import open_app
from tests.support import status


def test_a_receiver_in_a_background_task_still_commits_while_it_stops(ledger_url):
    results = []

    async def serve(started):
        async with open_app(Receiver(), ledger_url) as opened:
            try:
                started.set_result(None)
                await asyncio.Event().wait()
            finally:
                results.append((await asyncio.wait_for(opened.push(status()), 10)).result)

    async def main():
        started = asyncio.get_running_loop().create_future()
        serving = asyncio.create_task(serve(started))
        await asyncio.wait([started, serving], return_when=asyncio.FIRST_COMPLETED)

    asyncio.run(main())
    assert results == ["accepted"]


async def test_a_cancelled_commit_answers_its_items_and_those_behind_it():
    began = asyncio.get_running_loop().create_future()

    async def commit(items, again):
        if not began.done():
            began.set_result(asyncio.current_task())
            await asyncio.Event().wait()
        return items

    writer = Writer(commit)
    first, committing = writer.submit("first"), await began
    behind = writer.submit("behind")
    committing.cancel()
    for answer in (first, behind):
        with pytest.raises(CommitUnknown):
            await asyncio.wait_for(answer, 10)
    assert await writer.submit("later") == "later"
    await writer.close()
