"""A stop that is itself cancelled, as every stop may be when `asyncio.run` ends."""

import asyncio

import pytest

from receiver.util.background import Jobs, with_role


class SlowToEnd:
    """Work whose clean-up lasts until the test sets `may_end`."""

    def __init__(self):
        self.began, self.is_ending, self.may_end = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.has_ended = False

    async def run(self):
        self.began.set()
        try:
            await asyncio.Event().wait()
        finally:
            self.is_ending.set()
            await asyncio.wait_for(self.may_end.wait(), 10)
            self.has_ended = True

    async def cancel_during_clean_up(self, owner):
        await asyncio.wait_for(self.is_ending.wait(), 10)
        owner.cancel()
        asyncio.get_running_loop().call_later(0.01, self.may_end.set)
        with pytest.raises(asyncio.CancelledError):
            await owner


async def test_a_cancelled_stop_ends_only_after_its_jobs():
    jobs, work = Jobs(), SlowToEnd()
    jobs.start(work.run())
    await work.began.wait()
    await work.cancel_during_clean_up(asyncio.create_task(jobs.stop()))
    assert work.has_ended and not jobs.running


async def test_cancelling_a_stop_during_its_grace_cancels_the_jobs():
    jobs, work = Jobs(), SlowToEnd()
    jobs.start(work.run())
    stopping = asyncio.create_task(jobs.stop(grace=60))
    await work.began.wait()
    stopping.cancel()
    await work.cancel_during_clean_up(stopping)
    assert work.has_ended and not jobs.running


async def test_a_role_is_released_after_its_work_however_often_it_is_cancelled():
    work, released = SlowToEnd(), []

    class Roles:
        async def hold(self, name):
            return True

        async def release(self, name):
            released.append((name, work.has_ended))

    holder = asyncio.create_task(with_role(Roles(), "follow", work.run))
    await work.began.wait()
    holder.cancel()
    await work.cancel_during_clean_up(holder)
    assert released == [("follow", True)]
