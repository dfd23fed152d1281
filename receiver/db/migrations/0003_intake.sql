-- When the task's last new update was recorded. Unlike `heard_at`, no poll or duplicate moves it.
ALTER TABLE ledger_tasks ADD COLUMN updated_at DOUBLE PRECISION NOT NULL DEFAULT 0;
UPDATE ledger_tasks SET updated_at = coalesce(
    (SELECT u.received_at FROM ledger_updates u WHERE u.task = ledger_tasks.number
     ORDER BY u.seq DESC LIMIT 1),
    heard_at
);

-- The bytes that count towards the limit for one task. What older formats stored does not.
ALTER TABLE ledger_tasks ADD COLUMN size BIGINT NOT NULL DEFAULT 0;

-- The names under which the ledger was opened, so that it finds the spool and the token that it
-- had at an earlier address.
CREATE TABLE ledger_names (name TEXT PRIMARY KEY) WITHOUT ROWID;

-- The tokens that the replicas have generated for the default source. Each accepts them all.
CREATE TABLE ledger_generated_tokens (hash TEXT PRIMARY KEY) WITHOUT ROWID;
