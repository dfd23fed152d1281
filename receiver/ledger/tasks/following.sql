-- name: followed_task
-- One task.
SELECT task_id, context_id, state, follow, reconciles, quiet_for, heard_at, gone_at, memory
FROM ledger_tasks WHERE key = :key;

-- name: unfinished_tasks
-- The tasks of a source that its agent may know more about.
SELECT task_id, context_id, state, follow, reconciles, quiet_for, heard_at, gone_at, memory
FROM ledger_tasks WHERE stage = 0 AND source = :source AND task_id IS NOT NULL;

-- name: latest_due_tasks
-- The tasks whose turn came last, so that a new task or an ending need not wait behind a backlog.
SELECT task_id, context_id, state, follow, reconciles, quiet_for, heard_at, gone_at, memory
FROM ledger_tasks
WHERE source = :source AND reconcile_at IS NOT NULL AND reconcile_at BETWEEN :since AND :now
ORDER BY reconcile_at DESC
LIMIT :limit;

-- name: earliest_due_tasks
-- The tasks that have waited longest for their turn.
SELECT task_id, context_id, state, follow, reconciles, quiet_for, heard_at, gone_at, memory
FROM ledger_tasks
WHERE source = :source AND reconcile_at IS NOT NULL AND reconcile_at BETWEEN :since AND :now
ORDER BY reconcile_at
LIMIT :limit;

-- name: next_turn_at
-- When the next task of a source falls due.
SELECT reconcile_at FROM ledger_tasks
WHERE source = :source AND reconcile_at IS NOT NULL AND reconcile_at > :after
ORDER BY reconcile_at
LIMIT 1;

-- name: begin_turns
-- Move due tasks' turns on. An ended task gets another only while its runs wait for the answer.
UPDATE ledger_tasks
SET reconciles = reconciles + 1, quiet_for = n.quiet,
    reconcile_at = CASE WHEN stage = 0 OR held_until > :now THEN n.due END
FROM rows(:turns, task_key TEXT, due DOUBLE PRECISION, quiet DOUBLE PRECISION) n
WHERE ledger_tasks.key = n.task_key AND reconcile_at <= :now
RETURNING key;

-- name: set_turns
-- Set unfinished tasks' next turns. The "+ 0" keeps SQLite on the index of keys.
UPDATE ledger_tasks
SET reconciles = reconciles + 1, quiet_for = n.quiet, reconcile_at = n.due
FROM rows(:turns, task_key TEXT, due DOUBLE PRECISION, quiet DOUBLE PRECISION) n
WHERE ledger_tasks.key = n.task_key AND stage + 0 = 0;

-- name: expect_updates
-- Start the backoff afresh, with a turn by :due. A task whose pushes arrive keeps its slow turn.
UPDATE ledger_tasks
SET follow = coalesce(follow, :follow), reconciles = 0,
    reconcile_at = CASE
        WHEN reconcile_at < :due THEN reconcile_at
        WHEN coalesce(follow, :follow, 'push') = 'push' AND reconciles = 0 AND EXISTS (
            SELECT 1 FROM ledger_agents a WHERE a.source = ledger_tasks.source AND a.pushes_arrive = 1
        ) THEN reconcile_at
        ELSE :due
    END
WHERE key = :key AND stage + 0 = 0 AND gone_at IS NULL;

-- name: rely_on_pushes
-- A push has arrived for a task that was streamed, so it must not be streamed again.
UPDATE ledger_tasks SET follow = NULL WHERE key = :key;

-- name: postpone_turn
-- The agent has named the time to come back.
UPDATE ledger_tasks SET reconcile_at = :due WHERE key = :key;

-- name: mark_gone
-- The agent does not know an unfinished task. It gets no turn before the next start.
UPDATE ledger_tasks SET gone_at = coalesce(gone_at, :now), reconcile_at = NULL
WHERE key = :key AND stage = 0;

-- name: mark_found
-- The agent knows a task again that was gone.
UPDATE ledger_tasks SET gone_at = NULL, reconcile_at = coalesce(reconcile_at, :now)
WHERE key = :key AND stage = 0 AND gone_at IS NOT NULL;
