-- name: add_runs
-- -> pending, or at once running
INSERT INTO ledger_runs (task, seq, handler, deferred, due_at, state, attempt, ready, owner,
    max_attempts, at_most_once, changed_at)
SELECT n.*, :now
FROM rows(:runs, task BIGINT, seq BIGINT, handler TEXT, deferred BIGINT, due_at DOUBLE PRECISION,
    state TEXT, attempt BIGINT, ready BIGINT, owner BIGINT, max_attempts BIGINT,
    at_most_once BIGINT) n;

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

-- name: start_attempts
-- pending, retrying -> running
UPDATE ledger_runs
SET state = 'running', attempt = attempt + 1, ready = 0, deferred = 0, changed_at = :now,
    owner = n.owner, max_attempts = n.max_attempts, at_most_once = n.at_most_once
FROM rows(:runs, task BIGINT, seq BIGINT, handler TEXT, owner BIGINT, max_attempts BIGINT,
    at_most_once BIGINT) n
WHERE ledger_runs.task = n.task AND ledger_runs.seq = n.seq AND ledger_runs.handler = n.handler
  AND ledger_runs.state IN ('pending', 'retrying');

-- name: finish_attempts
-- running -> its outcome, if the run is still at that attempt. Tells whether its task has more to run
UPDATE ledger_runs
SET state = n.state, used = n.used, due_at = n.due_at, extra = 0, changed_at = :now,
    interruptions = n.interruptions, isolated = n.isolated,
    owner = NULL, max_attempts = NULL, at_most_once = NULL
FROM rows(:outcomes, task BIGINT, seq BIGINT, handler TEXT, attempt BIGINT, owner BIGINT,
    state TEXT, used BIGINT, due_at DOUBLE PRECISION, interruptions BIGINT, isolated BIGINT) n
WHERE ledger_runs.task = n.task AND ledger_runs.seq = n.seq AND ledger_runs.handler = n.handler
  AND ledger_runs.attempt = n.attempt AND ledger_runs.owner = n.owner
RETURNING ledger_runs.task, ledger_runs.seq, ledger_runs.handler, ledger_runs.attempt, EXISTS (
    SELECT 1 FROM ledger_runs w INDEXED BY ledger_runs_by_state
    WHERE w.state <> 'succeeded' AND w.state IN ('pending', 'retrying') AND w.task = ledger_runs.task
);

-- name: wake_runs
-- retrying, failed -> retrying now, with an attempt that does not count
UPDATE ledger_runs
SET state = 'retrying', extra = 1, changed_at = :now,
    due_at = CASE WHEN due_at < :now THEN due_at ELSE :now END
FROM rows(:runs, task BIGINT, seq BIGINT, handler TEXT) n
WHERE ledger_runs.task = n.task AND ledger_runs.seq = n.seq AND ledger_runs.handler = n.handler
  AND ledger_runs.state IN ('retrying', 'failed');

-- name: retry_runs
-- retrying -> retrying now; any finished state -> pending, with fresh attempts
UPDATE ledger_runs
SET state = CASE WHEN n.state = 'retrying' THEN 'retrying' ELSE 'pending' END,
    used = CASE WHEN n.state = 'retrying' THEN used ELSE 0 END,
    due_at = CASE WHEN n.state = 'retrying' AND due_at < :now THEN due_at ELSE :now END,
    approved = 1, changed_at = :now
FROM rows(:runs, task BIGINT, seq BIGINT, handler TEXT, state TEXT) n
WHERE ledger_runs.task = n.task AND ledger_runs.seq = n.seq AND ledger_runs.handler = n.handler
  AND ledger_runs.state = n.state AND ledger_runs.changed_at <= :unchanged_since
  AND ledger_runs.attempt = coalesce(:attempt, ledger_runs.attempt)
RETURNING ledger_runs.task, ledger_runs.handler;

-- name: discard_runs
-- -> discarded
UPDATE ledger_runs SET state = 'discarded', ready = 0, extra = 0, deferred = 0, changed_at = :now
FROM rows(:runs, task BIGINT, seq BIGINT, handler TEXT, state TEXT) n
WHERE ledger_runs.task = n.task AND ledger_runs.seq = n.seq AND ledger_runs.handler = n.handler
  AND ledger_runs.state = n.state AND ledger_runs.changed_at <= :unchanged_since
  AND ledger_runs.attempt = coalesce(:attempt, ledger_runs.attempt)
RETURNING ledger_runs.task, ledger_runs.handler;

-- name: release_runs
-- The agent has told how its task ended, so the runs that waited for that may go.
UPDATE ledger_runs SET deferred = 0, due_at = :now
WHERE state <> 'succeeded' AND state = 'pending' AND task = :task AND deferred = 1
RETURNING handler;

-- name: hasten_runs
-- An ending's late artifacts have come, or its agent cannot give them, so its runs wait less.
UPDATE ledger_runs SET due_at = :due_at
WHERE state <> 'succeeded' AND state = 'pending' AND task = :task AND deferred = 1
RETURNING handler;

-- name: follow_clock_back
-- Runs that were changed "in the future" wait from now, for as long as they were meant to.
UPDATE ledger_runs INDEXED BY ledger_runs_by_state
SET due_at = CASE WHEN due_at > changed_at THEN due_at - changed_at + :now
                  WHEN due_at > 0 THEN :now ELSE due_at END,
    changed_at = :now
WHERE state <> 'succeeded' AND state IN ('pending', 'retrying') AND changed_at > :future;

-- name: set_ready
-- Mark which runs are first in their queues.
UPDATE ledger_runs SET ready = n.ready
FROM rows(:runs, task BIGINT, seq BIGINT, handler TEXT, ready BIGINT) n
WHERE ledger_runs.task = n.task AND ledger_runs.seq = n.seq AND ledger_runs.handler = n.handler;

-- name: unready_pending
-- An earlier run is open again, so the pending ones behind it are no longer first in the queue.
UPDATE ledger_runs SET ready = 0
WHERE state <> 'succeeded' AND state = 'pending' AND ready = 1
  AND (task, handler) IN (SELECT l.task, l.handler FROM rows(:queues, task BIGINT, handler TEXT) l);

-- name: delete_runs
-- The runs of some tasks, unless they are running.
DELETE FROM ledger_runs
WHERE task IN (SELECT n.task FROM rows(:tasks, task BIGINT) n) AND state <> 'running';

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

-- name: add_failures
-- Keep what went wrong.
INSERT INTO ledger_failures (task, seq, handler, attempt, failed_at, error, traceback)
SELECT n.task, n.seq, n.handler, n.attempt, :now, n.error, n.traceback
FROM rows(:failures, task BIGINT, seq BIGINT, handler TEXT, attempt BIGINT, error TEXT,
    traceback TEXT) n;

-- name: trim_failures
-- Drop all but the last failures of one run.
DELETE FROM ledger_failures WHERE task = :task AND seq = :seq AND handler = :handler
  AND attempt <= (
    SELECT attempt FROM ledger_failures WHERE task = :task AND seq = :seq AND handler = :handler
    ORDER BY attempt DESC LIMIT 1 OFFSET :keep
  );

-- name: delete_failures
-- Their errors and tracebacks.
DELETE FROM ledger_failures WHERE task IN (SELECT n.task FROM rows(:tasks, task BIGINT) n);

-- name: open_runs
-- For some tasks: the runs that are running or retrying, and each handler's first pending one.
SELECT r.task AS task_number, r.seq, r.handler, r.due_at, r.deferred, r.state, r.attempt, r.used,
    r.extra, r.ready, r.interruptions, r.isolated, r.approved
FROM rows(:tasks, task BIGINT) t CROSS JOIN ledger_runs r INDEXED BY ledger_runs_by_state
WHERE r.state <> 'succeeded' AND r.state IN ('running', 'retrying') AND r.task = t.task
UNION ALL
SELECT r.task, r.seq, r.handler, r.due_at, r.deferred, r.state, r.attempt, r.used,
    r.extra, r.ready, r.interruptions, r.isolated, r.approved
FROM rows(:tasks, task BIGINT) t CROSS JOIN rows(:handlers, name TEXT) h CROSS JOIN ledger_runs r
WHERE r.task = t.task AND r.handler = h.name AND r.seq = (
    SELECT min(p.seq) FROM ledger_runs p INDEXED BY ledger_runs_by_state
    WHERE p.state <> 'succeeded' AND p.state = 'pending' AND p.task = t.task AND p.handler = h.name
);

-- name: runs_of_updates
-- The runs that the answers to duplicates report on.
SELECT r.task, r.seq, r.handler, r.state
FROM rows(:updates, task BIGINT, seq BIGINT) n CROSS JOIN ledger_runs r
WHERE r.task = n.task AND r.seq = n.seq;

-- name: stored_routes
-- What decides the handlers of each of a task's stored updates.
SELECT seq, kind, state, stale FROM ledger_updates
WHERE task = :task AND kind IN ('status', 'artifact', 'message') ORDER BY seq;
