-- name: old_tasks
-- A page of the tasks at one stage that were last heard of before some time, oldest first.
SELECT heard_at, number, key FROM ledger_tasks INDEXED BY ledger_tasks_by_age
WHERE stage = :stage AND heard_at < :before AND heard_at >= :after_time
  AND (heard_at > :after_time OR number > :after_number)
ORDER BY heard_at, number LIMIT :limit;

-- name: prunable_tasks
-- Those of them that are still old, and whose runs are all succeeded or discarded. The age of a
-- batch's tasks counts from when the batch is done.
SELECT t.number, t.task_id IS NOT NULL AS is_task
FROM rows(:tasks, number BIGINT) n CROSS JOIN ledger_tasks t
WHERE t.number = n.number AND t.heard_at < :before AND NOT EXISTS (
    SELECT 1 FROM ledger_runs r INDEXED BY ledger_runs_by_state
    WHERE r.state <> 'succeeded' AND r.task = t.number
      AND r.state IN ('pending', 'running', 'retrying', 'failed', 'rejected', 'held')
) AND NOT EXISTS (
    SELECT 1 FROM ledger_sends s CROSS JOIN ledger_batches b
    WHERE s.task_key = t.key AND b.number = s.batch AND (b.done_at IS NULL OR b.done_at >= :before)
);

-- name: prune_updates
-- Payloads.
DELETE FROM ledger_updates WHERE task IN (SELECT n.task FROM rows(:tasks, task BIGINT) n);

-- name: prune_details
-- History and metadata.
DELETE FROM ledger_details WHERE task IN (SELECT n.task FROM rows(:tasks, task BIGINT) n);

-- name: mark_pruned
-- Only what recognises duplicates is left of these tasks. pruned_at changes even if the clock has
-- not moved, because that tells every process to drop its cached copy of the task.
UPDATE ledger_tasks SET stage = 2, reconcile_at = NULL,
    pruned_at = CASE WHEN pruned_at >= :now THEN pruned_at + 0.001 ELSE :now END
WHERE number IN (SELECT n.task FROM rows(:tasks, task BIGINT) n);

-- name: prune_facts
-- What recognises duplicates.
DELETE FROM ledger_facts WHERE task IN (SELECT n.task FROM rows(:tasks, task BIGINT) n);

-- name: prune_sender_keys
-- Sender keys.
DELETE FROM ledger_sender_keys WHERE task IN (SELECT n.task FROM rows(:tasks, task BIGINT) n);

-- name: prune_tokens
-- The one-task tokens of these tasks.
DELETE FROM ledger_tokens WHERE task IN (SELECT n.task FROM rows(:tasks, task BIGINT) n);

-- name: prune_tasks
-- The tasks themselves.
DELETE FROM ledger_tasks WHERE number IN (SELECT n.task FROM rows(:tasks, task BIGINT) n);

-- name: prune_unused_tokens
-- One-task tokens that never met a task.
DELETE FROM ledger_tokens WHERE hash IN (
    SELECT hash FROM ledger_tokens WHERE task IS NULL AND created_at < :before LIMIT :limit
) AND task IS NULL;

-- name: prune_traffic
-- Old minutes of the traffic chart.
DELETE FROM ledger_counts WHERE (minute, name, shard) IN (
    SELECT minute, name, shard FROM ledger_counts
    WHERE minute > 0 AND minute < CAST(CAST(:before AS DOUBLE PRECISION) / 60 AS BIGINT) - 1
    LIMIT :limit
);

-- name: last_pruning
-- The times of the last pruning.
SELECT clock_at, trusted_at FROM ledger_retention WHERE id = 1;

-- name: newest_task_time
-- What stands in for them in a ledger that has not been pruned yet.
SELECT heard_at AS clock_at, heard_at AS trusted_at FROM ledger_tasks
WHERE number = (SELECT max(number) FROM ledger_tasks);

-- name: note_pruning
-- Store them.
INSERT INTO ledger_retention (id, clock_at, trusted_at) VALUES (1, :clock_at, :trusted_at)
ON CONFLICT (id) DO UPDATE SET clock_at = excluded.clock_at, trusted_at = excluded.trusted_at;
