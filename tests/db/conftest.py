from contextlib import AsyncExitStack

import pytest

from receiver.db.opening import open_database


@pytest.fixture
async def connect():
    """Opens a database as one more process would, and closes it with the test."""
    async with AsyncExitStack() as stack:

        async def open_one(url, *schema, **options):
            db = await open_database(str(url), *schema, **options)
            stack.push_async_callback(db.close)
            return db

        yield open_one
