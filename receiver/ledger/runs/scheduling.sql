-- name: open_runs
-- For some tasks: the runs that are running or retrying, and each handler's first pending one.
SELECT r.task, r.seq, r.handler, r.deferred, r.due_at, r.state, r.attempt, r.used, r.extra, r.ready
FROM rows(:tasks, task BIGINT) t CROSS JOIN ledger_runs r INDEXED BY ledger_runs_by_state
WHERE r.state <> 'succeeded' AND r.state IN ('running', 'retrying') AND r.task = t.task
UNION ALL
SELECT r.task, r.seq, r.handler, r.deferred, r.due_at, r.state, r.attempt, r.used, r.extra, r.ready
FROM rows(:tasks, task BIGINT) t CROSS JOIN rows(:handlers, name TEXT) h CROSS JOIN ledger_runs r
WHERE r.task = t.task AND r.handler = h.name AND r.seq = (
    SELECT min(p.seq) FROM ledger_runs p INDEXED BY ledger_runs_by_state
    WHERE p.state <> 'succeeded' AND p.state = 'pending' AND p.task = t.task AND p.handler = h.name
);

-- name: ready_runs
-- One handler's runs that could start by some time, the longest due first.
SELECT r.due_at, r.task, (SELECT t.key FROM ledger_tasks t WHERE t.number = r.task)
FROM ledger_runs r INDEXED BY ledger_runs_ready
WHERE r.ready = 1 AND r.handler = :handler AND r.due_at > 0 AND r.due_at <= :until
  AND NOT EXISTS (
    SELECT 1 FROM ledger_runs b INDEXED BY ledger_runs_by_state
    WHERE b.state <> 'succeeded' AND b.state = 'running' AND b.task = r.task
  )
  AND r.task NOT IN (SELECT s.task FROM rows(:skip, task BIGINT) s)
ORDER BY r.due_at LIMIT :limit;

-- name: interrupted_runs
-- The tasks that have a run to resume after a crash.
SELECT packed(r.task, t.key)
FROM rows(:handlers, name TEXT) h CROSS JOIN ledger_runs r INDEXED BY ledger_runs_ready
CROSS JOIN ledger_tasks t
WHERE r.ready = 1 AND r.handler = h.name AND r.due_at = 0 AND t.number = r.task
  AND NOT EXISTS (
    SELECT 1 FROM ledger_runs b INDEXED BY ledger_runs_by_state
    WHERE b.state <> 'succeeded' AND b.state = 'running' AND b.task = r.task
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
-- Mark which runs are first in line.
UPDATE ledger_runs SET ready = n.ready
FROM rows(:runs, task BIGINT, seq BIGINT, handler TEXT, ready BIGINT) n
WHERE ledger_runs.task = n.task AND ledger_runs.seq = n.seq AND ledger_runs.handler = n.handler;

-- name: unready_pending
-- An earlier run is open again, so the pending ones behind it are no longer first in line.
UPDATE ledger_runs SET ready = 0
WHERE state <> 'succeeded' AND state = 'pending' AND ready = 1
  AND (task, handler) IN (SELECT l.task, l.handler FROM rows(:lines, task BIGINT, handler TEXT) l);

-- name: start_attempts
-- pending, retrying -> running
UPDATE ledger_runs
SET state = 'running', attempt = attempt + 1, ready = 0, deferred = 0, changed_at = :now,
    owner = n.owner, max_attempts = n.max_attempts, at_most_once = n.at_most_once
FROM rows(:runs, task BIGINT, seq BIGINT, handler TEXT, owner BIGINT, max_attempts BIGINT,
    at_most_once BIGINT) n
WHERE ledger_runs.task = n.task AND ledger_runs.seq = n.seq AND ledger_runs.handler = n.handler
  AND ledger_runs.state IN ('pending', 'retrying');

-- name: attempt_updates
-- What attempts need of their tasks and updates, and whether a later update exists.
SELECT n.task, t.key, t.source, t.task_id, u.id, u.stale, u.ambiguous,
    CASE WHEN n.payload = 1 THEN u.payload END,
    (SELECT max(l.seq) FROM ledger_updates l WHERE l.task = n.task) > n.seq
FROM rows(:runs, task BIGINT, seq BIGINT, payload BIGINT) n
CROSS JOIN ledger_tasks t CROSS JOIN ledger_updates u
WHERE t.number = n.task AND u.task = n.task AND u.seq = n.seq;
