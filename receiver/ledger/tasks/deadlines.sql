-- An unfinished task is due at its deadline, or as soon as its agent no longer knows it.

-- name: next_deadlines
-- The tasks of a source that have not yet been found overdue, in the order in which they are due.
SELECT key, task_id, coalesce(gone_at, deadline_at) AS due_at
FROM ledger_tasks INDEXED BY ledger_tasks_by_deadline
WHERE stage = 0 AND overdue_at IS NULL AND coalesce(gone_at, deadline_at) IS NOT NULL
  AND source = :source AND task_id IS NOT NULL
ORDER BY coalesce(gone_at, deadline_at) LIMIT :limit;

-- name: mark_overdue
-- Mark a task as overdue, unless it has ended, is no longer due or is marked already.
UPDATE ledger_tasks SET overdue_at = :now
WHERE key = :key AND stage = 0 AND overdue_at IS NULL AND coalesce(gone_at, deadline_at) <= :now;
