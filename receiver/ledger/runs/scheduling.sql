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

-- name: ready_isolated_runs
-- The same for the runs of several handlers that must run alone.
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
SELECT packed(a.task_number, a.task_key, a.source, a.task_id, a.topic, a.traceparent, a.id, a.kind,
    a.state, a.stale, a.ambiguous, a.payload, a.last_seq)
FROM (
    SELECT n.task AS task_number, t.key AS task_key, t.source, t.task_id, t.topic, t.traceparent,
        u.id, u.kind, u.state, u.stale, u.ambiguous,
        CASE WHEN n.payload = 1 AND length(u.payload) < 16384 THEN u.payload END AS payload,
        (SELECT max(l.seq) FROM ledger_updates l WHERE l.task = n.task) AS last_seq
    FROM rows(:runs, task BIGINT, seq BIGINT, payload BIGINT) n
    CROSS JOIN ledger_tasks t CROSS JOIN ledger_updates u
    WHERE t.number = n.task AND u.task = n.task AND u.seq = n.seq
) a;

-- name: attempt_payload
-- A payload that was left out.
SELECT payload FROM ledger_updates WHERE task = :task AND seq = :seq;
