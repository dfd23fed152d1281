import pytest

from tests.admin.agent import serving
from tests.admin.client import open_admin


@pytest.fixture
async def admin(ledger_url):
    async with open_admin(ledger_url) as client:
        yield client


@pytest.fixture
def agent():
    with serving() as started:
        yield started
