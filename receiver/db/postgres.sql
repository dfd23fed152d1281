-- name: lock [postgresql]
-- Wait for transaction locks, in the order given.
SELECT count(pg_advisory_xact_lock(k.number)) FROM rows(:keys, number BIGINT) k;

-- name: try_lock [postgresql]
-- Take the transaction locks that are free.
SELECT k.number FROM rows(:keys, number BIGINT) k WHERE pg_try_advisory_xact_lock(k.number);

-- name: live_owners [postgresql]
-- The dispatchers whose sessions still hold their locks.
SELECT CAST(objid AS BIGINT) FROM pg_locks
WHERE locktype = 'advisory' AND granted AND objsubid = 2 AND CAST(classid AS BIGINT) = :owners
  AND database = (SELECT oid FROM pg_database WHERE datname = current_database());

-- name: notify [postgresql]
-- Wake the other replicas.
SELECT pg_notify('a2a_receiver', '');

-- name: schema_tables [postgresql]
-- How many tables a schema has, and whether the ledger's version is among them.
SELECT count(*), count(*) FILTER (WHERE tablename = 'ledger_version')
FROM pg_tables WHERE schemaname = :schema;
