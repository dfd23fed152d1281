-- name: attempt_updates
-- What attempts need of their tasks and updates. The payload is left out if it is long.
SELECT a.task_number, a.seq, a.task_key, a.source, a.topic, a.kind, a.state, a.stale,
    a.task_id, a.traceparent, a.id, a.ambiguous, a.payload
FROM (
    SELECT n.task AS task_number, n.seq, t.key AS task_key, t.source, t.task_id, t.topic,
        t.traceparent, u.id, u.kind, u.state, u.stale, u.ambiguous,
        CASE WHEN n.payload = 1 AND length(u.payload) < 16384 THEN u.payload END AS payload
    FROM rows(:runs, task BIGINT, seq BIGINT, payload BIGINT) n
    CROSS JOIN ledger_tasks t CROSS JOIN ledger_updates u
    WHERE t.number = n.task AND u.task = n.task AND u.seq = n.seq
) a;

-- name: attempt_payload
-- A payload that was left out.
SELECT payload FROM ledger_updates WHERE task = :task AND seq = :seq;
