"""Tables other than the ledger's, such as the guard's."""

import pytest

from receiver.db.database import LEDGER, Schema
from receiver.errors import SetupError


@pytest.fixture
def other(tmp_path):
    (tmp_path / "0001_keys.sql").write_text("CREATE TABLE keys (body BYTES);")
    (tmp_path / "0002_more.postgresql.sql").write_text("ALTER TABLE keys ADD COLUMN at POINT;")
    return Schema("other", 0x41324100, tmp_path)


def test_a_migration_may_be_for_one_database(other):
    assert other.scripts("sqlite") == ("CREATE TABLE keys (body BLOB);", "")
    assert "POINT" in other.scripts("postgresql")[1]


async def test_a_file_holds_one_schema(other, tmp_path, connect):
    await connect(tmp_path / "other.db", other)
    with pytest.raises(SetupError, match="name another file"):
        await connect(tmp_path / "other.db", LEDGER)


async def test_two_schemas_of_a_database_share_no_owner_and_no_role(other, postgres_url, connect):
    ledger, db = await connect(postgres_url), await connect(postgres_url, other)
    owners = {await ledger.register_owner(), await db.register_owner()}
    assert await db.live_owners(owners) == {db.owner}
    assert await ledger.roles.hold("pruner") and await db.roles.hold("pruner")


async def test_any_text_is_a_lock_key(postgres_url, connect):
    first, second = await connect(postgres_url), await connect(postgres_url)

    async def while_locked(tx):
        await tx.lock(["source:billing"])
        return await second.write(lambda tx: tx.try_lock(["source:billing", "source:büro\ud800"]))

    assert await first.write(while_locked) == ["source:büro\ud800"]
