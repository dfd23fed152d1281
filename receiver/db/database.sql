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

-- name: schema_tables [postgresql]
-- The names of a schema's tables.
SELECT tablename FROM pg_tables WHERE schemaname = :schema ORDER BY tablename;

-- name: index_checks [postgresql]
-- For each index of a schema, the call that verifies it. None unless this role may use amcheck.
SELECT i.relname, format('SELECT %s.bt_index_check(%s, true)', CAST(f.pronamespace AS regnamespace), i.oid)
FROM pg_class i, pg_proc f
WHERE i.relnamespace = to_regnamespace(:schema) AND i.relkind = 'i'
  AND i.relam = (SELECT oid FROM pg_am WHERE amname = 'btree')
  AND f.proname = 'bt_index_check' AND f.pronargs = 2 AND has_function_privilege(f.oid, 'EXECUTE');

-- name: other_programs [postgresql]
-- The names that the database's other sessions go by.
SELECT application_name FROM pg_stat_activity
WHERE datname = current_database() AND pid <> pg_backend_pid();

-- name: is_copy [postgresql]
-- Whether the mark has been written anew, as by pg_restore. A standby and pg_upgrade keep all three.
SELECT name <> concat_ws(' ', (SELECT oid FROM pg_database WHERE datname = current_database()),
    tableoid, xmin)
FROM ledger_mark;

-- name: renew_mark [postgresql]
-- Name the database, the table and the transaction that writes the row.
UPDATE ledger_mark SET name = concat_ws(' ',
    (SELECT oid FROM pg_database WHERE datname = current_database()), tableoid,
    txid_current() % 4294967296);

-- name: renew_mark [sqlite]
-- A new name, so that no other copy of the original fits the mark's file from now on.
UPDATE ledger_mark SET name = hex(randomblob(8));

-- name: read_mark [sqlite]
-- The mark, and whether the file has a write-ahead log.
SELECT name, writes, journal_mode FROM ledger_mark, pragma_journal_mode;

-- name: advance_mark [sqlite]
-- Count a write.
UPDATE ledger_mark SET writes = writes + 1 RETURNING name, writes;
