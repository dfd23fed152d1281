-- name: ready_runs
-- One handler's ready runs on tasks that have no attempt under way, the earliest due first.
SELECT r.due_at, r.task AS task_number,
    (SELECT t.key FROM ledger_tasks t WHERE t.number = r.task) AS task_key
FROM ledger_runs r INDEXED BY ledger_runs_ready
WHERE r.ready = 1 AND r.handler = :handler AND r.isolated = 0
  AND NOT EXISTS (
    SELECT 1 FROM ledger_runs b INDEXED BY ledger_runs_by_state
    WHERE b.state <> 'succeeded' AND b.state = 'running' AND b.task = r.task
  )
ORDER BY r.due_at LIMIT :limit;

-- name: ready_runs_of_version
-- The same, among the runs that one version of the handler subscribes to.
SELECT r.due_at, r.task AS task_number, t.key AS task_key
FROM ledger_runs r INDEXED BY ledger_runs_ready CROSS JOIN ledger_tasks t CROSS JOIN ledger_updates u
WHERE r.ready = 1 AND r.handler = :handler AND r.isolated = 0
  AND t.number = r.task AND u.task = r.task AND u.seq = r.seq
  AND u.kind IN (SELECT k.name FROM rows(:kinds, name TEXT) k)
  AND (:any_state = 1 OR u.state IS NULL OR u.state IN (SELECT s.name FROM rows(:states, name TEXT) s))
  AND (CAST(:source AS TEXT) IS NULL OR t.source = :source)
  AND (CAST(:topic AS TEXT) IS NULL OR t.topic = :topic)
  AND (:include_stale = 1 OR u.stale = 0)
  AND NOT EXISTS (
    SELECT 1 FROM ledger_runs b INDEXED BY ledger_runs_by_state
    WHERE b.state <> 'succeeded' AND b.state = 'running' AND b.task = r.task
  )
ORDER BY r.due_at LIMIT :limit;

-- name: ready_isolated_runs
-- The ready runs of several handlers that must run alone.
SELECT r.due_at, r.task AS task_number,
    (SELECT t.key FROM ledger_tasks t WHERE t.number = r.task) AS task_key
FROM ledger_runs r INDEXED BY ledger_runs_isolated
WHERE r.ready = 1 AND r.isolated = 1 AND r.due_at >= 0
  AND r.handler IN (SELECT h.name FROM rows(:handlers, name TEXT) h)
  AND NOT EXISTS (
    SELECT 1 FROM ledger_runs b INDEXED BY ledger_runs_by_state
    WHERE b.state <> 'succeeded' AND b.state = 'running' AND b.task = r.task
  )
ORDER BY r.due_at LIMIT :limit;

-- name: attempt_updates
-- What attempts need of their tasks and updates. The payload is left out if it is long.
SELECT n.task AS task_number, n.seq, t.key AS task_key, t.source, t.topic, u.kind, u.state, u.stale,
    t.task_id, t.traceparent, u.id, u.ambiguous,
    (CASE WHEN n.payload = 1 AND length(u.payload) < 16384 THEN u.payload END) AS payload, t.restored
FROM rows(:runs, task BIGINT, seq BIGINT, payload BIGINT) n
CROSS JOIN ledger_tasks t CROSS JOIN ledger_updates u
WHERE t.number = n.task AND u.task = n.task AND u.seq = n.seq;

-- name: attempt_payload
-- A payload that was left out.
SELECT payload FROM ledger_updates WHERE task = :task AND seq = :seq;

-- name: running_counts
-- Each handler's attempts under way, over all processes.
SELECT handler, count(*) AS attempts
FROM ledger_runs INDEXED BY ledger_runs_by_state
WHERE state <> 'succeeded' AND state = 'running' GROUP BY handler;

-- name: next_starts
-- When each handler's rate allows its next attempt.
SELECT name, next_start_at FROM ledger_handlers;

-- name: set_next_start
-- When a handler's rate allows its next attempt.
INSERT INTO ledger_handlers (name, next_start_at) VALUES (:name, :at)
ON CONFLICT (name) DO UPDATE SET next_start_at = excluded.next_start_at;
