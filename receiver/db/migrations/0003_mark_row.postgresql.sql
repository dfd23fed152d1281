-- The table has no key, so that pg_repack leaves its row alone. A publication needs this instead.
ALTER TABLE ledger_mark REPLICA IDENTITY FULL;
INSERT INTO ledger_mark (name) VALUES ('');

-- As `renew_mark`, unless this is a restored copy of an older format that has not been used since.
-- pg_restore makes tables in the order of their names, and adds their keys after their rows.
UPDATE ledger_mark SET name = concat_ws(' ',
    (SELECT oid FROM pg_database WHERE datname = current_database()), tableoid,
    txid_current() % 4294967296)
WHERE to_regclass('ledger_tasks') < to_regclass('ledger_counts') OR EXISTS (
    SELECT 1 FROM ledger_counts n, pg_constraint k
    WHERE k.conrelid = n.tableoid AND k.contype = 'p' AND age(n.xmin) BETWEEN 1 AND age(k.xmin) - 1
);
