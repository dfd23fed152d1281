-- name: unfinished_tasks
-- The tasks of a source that its agent may know more about.
SELECT task_id FROM ledger_tasks
WHERE stage = 0 AND source = :source AND task_id IS NOT NULL AND gone_at IS NULL;

-- name: due_reconciles
-- The latest first: a task that has just ended must not wait behind the backlog of a start.
SELECT key, task_id, reconciles FROM ledger_tasks
WHERE source = :source AND reconcile_at IS NOT NULL AND reconcile_at <= :now
ORDER BY reconcile_at DESC
LIMIT :limit;

-- name: begin_reconcile
-- Move a due task's next turn on. An ended task has no further one.
UPDATE ledger_tasks
SET reconciles = reconciles + 1,
    reconcile_at = CASE WHEN stage = 0 THEN CAST(:next AS DOUBLE PRECISION) END
WHERE key = :key AND reconcile_at <= :now
RETURNING number;

-- name: restart_reconciles
-- Start the backoff afresh, with a turn by :due. The "+ 0" keeps SQLite on the index of keys.
UPDATE ledger_tasks
SET reconciles = 0, reconcile_at = CASE WHEN reconcile_at < :due THEN reconcile_at ELSE :due END
WHERE key IN (SELECT r.key FROM rows(:keys, key TEXT) r) AND stage + 0 = 0 AND gone_at IS NULL;

-- name: postpone_reconcile
-- The agent has named the time to come back.
UPDATE ledger_tasks SET reconcile_at = :due WHERE key = :key AND gone_at IS NULL;

-- name: mark_gone
-- The agent does not know an unfinished task, so it is not asked again.
UPDATE ledger_tasks SET gone_at = coalesce(gone_at, :now), reconcile_at = NULL
WHERE key = :key AND stage = 0;

-- name: all_agents
-- What is known of every source's agent.
SELECT source, profile, last_error, failing_since FROM ledger_agents ORDER BY source;
