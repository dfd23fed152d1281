-- name: stored_routes
-- What decides the handlers of each of a task's stored updates.
SELECT seq, kind, state, stale FROM ledger_updates
WHERE task = :task AND kind IN ('status', 'artifact', 'message') ORDER BY seq;

-- name: add_missing_runs
-- -> pending, for the updates that are still stored and that the handler has no run for
INSERT INTO ledger_runs (task, seq, handler, state, deferred, due_at, changed_at)
SELECT u.task, u.seq, n.handler, 'pending', CASE WHEN n.due_at > :now THEN 1 ELSE 0 END, n.due_at,
    :now
FROM rows(:runs, task BIGINT, seq BIGINT, handler TEXT, due_at DOUBLE PRECISION) n
CROSS JOIN ledger_updates u
WHERE u.task = n.task AND u.seq = n.seq
ON CONFLICT (task, seq, handler) DO NOTHING
RETURNING task, handler;

-- name: delete_runs
-- The runs of some tasks, unless they are running.
DELETE FROM ledger_runs
WHERE task IN (SELECT n.task FROM rows(:tasks, task BIGINT) n) AND state <> 'running';

-- name: delete_failures
-- Their errors and tracebacks.
DELETE FROM ledger_failures WHERE task IN (SELECT n.task FROM rows(:tasks, task BIGINT) n);

-- name: mark_restored_tasks
-- The tasks that were unfinished at the backup, or had unfinished runs.
UPDATE ledger_tasks SET restored = 1
WHERE stage = 0 OR number IN (
    SELECT task FROM ledger_runs INDEXED BY ledger_runs_by_state
    WHERE state <> 'succeeded' AND state IN ('pending', 'running', 'retrying')
);

-- name: withdraw_approvals
-- What an operator retried before the backup may have run since.
UPDATE ledger_runs INDEXED BY ledger_runs_by_state SET approved = 0
WHERE state <> 'succeeded' AND approved = 1;
