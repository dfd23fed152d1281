-- name: spool_create_pushes
-- Pushes in the order of their arrival. `push` is the whole of one, as MessagePack.
CREATE TABLE IF NOT EXISTS spooled (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    task_key TEXT NOT NULL,
    unchecked INTEGER NOT NULL,
    push BLOB NOT NULL
);

-- name: spool_create_index
-- For finding one task's pushes.
CREATE INDEX IF NOT EXISTS spooled_by_task ON spooled (task_key, number);

-- name: spool_create_totals
-- One row, so that the size is known without reading every push.
CREATE TABLE IF NOT EXISTS totals AS SELECT 0 AS entries, 0 AS bytes, 0 AS unchecked_bytes;

-- name: spool_create_owner
-- One row: the ledger that the pushes are for.
CREATE TABLE IF NOT EXISTS owner AS SELECT :name AS name;

-- name: spool_owner
-- That ledger.
SELECT name FROM owner;

-- name: spool_totals
-- How much is spooled.
SELECT entries, bytes, unchecked_bytes FROM totals;

-- name: spool_set_totals
-- How much is spooled after this transaction.
UPDATE totals SET entries = :entries, bytes = :bytes, unchecked_bytes = :unchecked_bytes;

-- name: spool_add
-- A push that the ledger could not take.
INSERT INTO spooled (id, task_key, unchecked, push) VALUES (:id, :task_key, :unchecked, :push)
ON CONFLICT (id) DO NOTHING;

-- name: spool_remove
-- A push that the ledger now holds.
DELETE FROM spooled WHERE id = :id RETURNING length(push), unchecked;

-- name: spool_of_task
-- One task's oldest pushes.
SELECT number, task_key, push FROM spooled WHERE task_key = :task_key ORDER BY number LIMIT :limit;

-- name: spool_next
-- The next pushes.
SELECT number, task_key, push FROM spooled WHERE number > :after ORDER BY number LIMIT :limit;
