-- name: check_tasks
-- A page of tasks.
SELECT number, source, task_id, memory FROM ledger_tasks WHERE number > :after
ORDER BY number LIMIT :limit;

-- name: check_facts
-- What recognises the duplicates of a range of tasks.
SELECT task, value FROM ledger_facts WHERE task BETWEEN :first AND :last;

-- name: check_updates
-- A page of updates and notices, up to some task.
SELECT task, seq AS place, kind, payload FROM ledger_updates
WHERE (task, seq) > (:task, :place) AND task <= :last ORDER BY task, seq LIMIT :limit;

-- name: check_details
-- The same for metadata and history.
SELECT task, position AS place, CASE position WHEN 0 THEN 'metadata' ELSE 'history' END AS kind,
    payload
FROM ledger_details
WHERE (task, position) > (:task, :place) AND task <= :last ORDER BY task, position LIMIT :limit;

-- name: check_runs
-- The runs of a range of tasks whose update is missing.
SELECT task, seq, handler FROM ledger_runs r
WHERE task BETWEEN :first AND :last
  AND NOT EXISTS (SELECT 1 FROM ledger_updates u WHERE u.task = r.task AND u.seq = r.seq);

-- name: check_sends
-- A page of sends.
SELECT number, source, coalesce(name, key), request, answer FROM ledger_sends WHERE number > :after
ORDER BY number LIMIT :limit;
