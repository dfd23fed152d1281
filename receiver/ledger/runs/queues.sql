-- name: open_runs
-- For some tasks: the runs that are running or retrying, and each handler's first pending one.
SELECT r.task AS task_number, r.seq, r.handler, r.due_at, r.deferred, r.state, r.attempt, r.used,
    r.extra, r.ready, r.interruptions, r.isolated
FROM rows(:tasks, task BIGINT) t CROSS JOIN ledger_runs r INDEXED BY ledger_runs_by_state
WHERE r.state <> 'succeeded' AND r.state IN ('running', 'retrying') AND r.task = t.task
UNION ALL
SELECT r.task, r.seq, r.handler, r.due_at, r.deferred, r.state, r.attempt, r.used,
    r.extra, r.ready, r.interruptions, r.isolated
FROM rows(:tasks, task BIGINT) t CROSS JOIN rows(:handlers, name TEXT) h CROSS JOIN ledger_runs r
WHERE r.task = t.task AND r.handler = h.name AND r.seq = (
    SELECT min(p.seq) FROM ledger_runs p INDEXED BY ledger_runs_by_state
    WHERE p.state <> 'succeeded' AND p.state = 'pending' AND p.task = t.task AND p.handler = h.name
);

-- name: add_runs
-- -> pending, or at once running
INSERT INTO ledger_runs (task, seq, handler, deferred, due_at, state, attempt, ready, owner,
    max_attempts, at_most_once, changed_at)
SELECT n.*, :now
FROM rows(:runs, task BIGINT, seq BIGINT, handler TEXT, deferred BIGINT, due_at DOUBLE PRECISION,
    state TEXT, attempt BIGINT, ready BIGINT, owner BIGINT, max_attempts BIGINT,
    at_most_once BIGINT) n;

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

-- name: start_attempts
-- pending, retrying -> running
UPDATE ledger_runs
SET state = 'running', attempt = attempt + 1, ready = 0, deferred = 0, changed_at = :now,
    owner = n.owner, max_attempts = n.max_attempts, at_most_once = n.at_most_once
FROM rows(:runs, task BIGINT, seq BIGINT, handler TEXT, owner BIGINT, max_attempts BIGINT,
    at_most_once BIGINT) n
WHERE ledger_runs.task = n.task AND ledger_runs.seq = n.seq AND ledger_runs.handler = n.handler
  AND ledger_runs.state IN ('pending', 'retrying');

-- name: follow_clock_back
-- Runs that were changed "in the future" wait from now, for as long as they were meant to.
UPDATE ledger_runs INDEXED BY ledger_runs_by_state
SET due_at = CASE WHEN due_at > changed_at THEN due_at - changed_at + :now
                  WHEN due_at > 0 THEN :now ELSE due_at END,
    changed_at = :now
WHERE state <> 'succeeded' AND state IN ('pending', 'retrying') AND changed_at > :future;
