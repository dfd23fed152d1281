-- name: task_by_key
-- One task's row.
SELECT number, source, task_id, context_id, ref, topic, memory, pruned_at, overdue_at
FROM ledger_tasks WHERE key = :key;

-- name: task_content
-- The artifact updates after some point, and the current status if it is after that point too.
SELECT seq, replaces, payload FROM ledger_updates
WHERE task = :task AND seq > :after AND stale = 0 AND (kind = 'artifact' OR seq = :current)
ORDER BY seq;

-- name: last_statuses_with_parts
-- The last statuses after some point whose messages have parts, the newest first.
SELECT seq, stale, payload FROM ledger_updates
WHERE task = :task AND seq > :after AND kind = 'status' AND payload LIKE '%"parts":[{%'
ORDER BY seq DESC LIMIT :limit;

-- name: task_details
-- A range of a task's metadata (position 0) and history.
SELECT payload FROM ledger_details
WHERE task = :task AND position BETWEEN :first AND :last ORDER BY position;
