-- name: task_or_send
-- Whether a task is known, and whether a token that was made for a send has yet to meet its task.
SELECT EXISTS (SELECT 1 FROM ledger_tasks WHERE key = :key) AS is_known,
    EXISTS (
        SELECT 1 FROM ledger_tokens
        WHERE task IS NULL AND created_at BETWEEN :earliest AND :latest
            AND source = :source AND send IS NOT NULL
    ) AS is_sending;

-- name: ledger_names
-- The names under which the ledger was opened. It reads the whole table.
SELECT name FROM ledger_names;

-- name: add_ledger_name
-- A further one.
INSERT INTO ledger_names (name) VALUES (:name) ON CONFLICT DO NOTHING;

-- name: generated_token_exists
-- Whether a replica has generated the token with this hash.
SELECT 1 FROM ledger_generated_tokens WHERE hash = :hash;

-- name: add_generated_token
-- This replica's.
INSERT INTO ledger_generated_tokens (hash) VALUES (:hash) ON CONFLICT DO NOTHING;
