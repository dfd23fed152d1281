-- name: select_runs
-- A page of the runs that match an operator's filters.
SELECT r.task AS task_number, r.seq, r.handler, r.state, t.key AS task_key
FROM ledger_runs r CROSS JOIN ledger_tasks t
WHERE (r.task, r.seq, r.handler) > (:after_task, :after_seq, :after_handler) AND t.number = r.task
  AND r.state IN (SELECT s.state FROM rows(:states, state TEXT) s)
  AND (CAST(:handler AS TEXT) IS NULL OR r.handler = :handler)
  AND (CAST(:task_id AS TEXT) IS NULL OR t.task_id = :task_id)
  AND (CAST(:source AS TEXT) IS NULL OR t.source = :source)
ORDER BY r.task, r.seq, r.handler LIMIT :limit;

-- name: runs_by_id
-- The runs that an operator has named.
SELECT r.task AS task_number, r.seq, r.handler, r.state, t.key AS task_key
FROM rows(:ids, task BIGINT, seq BIGINT, handler TEXT) n
CROSS JOIN ledger_runs r CROSS JOIN ledger_tasks t
WHERE r.task = n.task AND r.seq = n.seq AND r.handler = n.handler AND t.number = r.task
  AND (CAST(:handler AS TEXT) IS NULL OR r.handler = :handler)
  AND (CAST(:task_id AS TEXT) IS NULL OR t.task_id = :task_id)
  AND (CAST(:source AS TEXT) IS NULL OR t.source = :source);

-- name: stored_updates
-- A page of stored updates.
SELECT u.task AS task_number, u.seq, t.key AS task_key, t.source, t.topic, u.kind, u.state, u.stale
FROM ledger_updates u CROSS JOIN ledger_tasks t
WHERE (u.task, u.seq) > (:after_task, :after_seq) AND u.received_at >= :since AND t.number = u.task
ORDER BY u.task, u.seq LIMIT :limit;

-- name: count_pruned_tasks
-- The tasks, heard of since some time, whose updates have been deleted.
SELECT count(*) FROM ledger_tasks INDEXED BY ledger_tasks_by_age
WHERE stage = 2 AND heard_at >= :since
  AND (CAST(:source AS TEXT) IS NULL OR source = :source)
  AND (CAST(:topic AS TEXT) IS NULL OR topic = :topic);
