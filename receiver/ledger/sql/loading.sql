-- name: task_by_key
-- One task's row.
SELECT number, source, task_id, context_id, ref, memory, pruned_at FROM ledger_tasks
WHERE key = :key;

-- name: task_content
-- The artifact updates after some point, and the current status if it is after that point too.
SELECT replaces, payload FROM ledger_updates
WHERE task = :task AND seq > :after AND stale = 0 AND (kind = 'artifact' OR seq = :current)
ORDER BY seq;

-- name: task_details
-- A range of a task's metadata (position 0) and history.
SELECT payload FROM ledger_details
WHERE task = :task AND position BETWEEN :first AND :last ORDER BY position;

-- name: export_tasks
-- A page of tasks that still have payloads.
SELECT number, key, source, ref FROM ledger_tasks
WHERE number > :after AND stage <> 2 AND (CAST(:source AS TEXT) IS NULL OR source = :source)
ORDER BY number LIMIT :limit;

-- name: export_updates
-- A page of one task's updates.
SELECT seq, id, replaces, stale, payload FROM ledger_updates
WHERE task = :task AND seq > :after ORDER BY seq LIMIT :limit;

-- name: add_token
-- A one-task token that has no task yet.
INSERT INTO ledger_tokens (hash, source, ref, send, created_at)
VALUES (:hash, :source, :ref, :send, :now);

-- name: token_exists
-- Whether a source has this one-task token.
SELECT 1 FROM ledger_tokens WHERE hash = :hash AND source = :source;

-- name: add_probe
-- Something to write, to learn whether writing works. No task has the number 0.
INSERT INTO ledger_details (task, position, payload) VALUES (0, 0, :padding);

-- name: remove_probe
-- Take it back.
DELETE FROM ledger_details WHERE task = 0;
