-- name: an_open_run
-- One of a task's runs that is pending, running or retrying.
SELECT seq FROM ledger_runs INDEXED BY ledger_runs_by_state
WHERE state <> 'succeeded' AND state IN ('pending', 'running', 'retrying') AND task = :task
LIMIT 1;

-- name: updates_after
-- A page of a task's updates, without the notices that share their table.
SELECT task, seq, id, stale, ambiguous, replaces, payload FROM ledger_updates
WHERE task = :task AND seq > :after AND kind IN ('status', 'artifact', 'message')
ORDER BY seq LIMIT :limit;

-- name: update_position
-- The place of an update in its task.
SELECT u.seq FROM ledger_tasks t CROSS JOIN ledger_updates u
WHERE t.key = :key AND u.task = t.number AND u.id = :id;

-- name: sources_of_keys
-- The sources of those of these tasks that exist.
SELECT t.source FROM rows(:keys, key TEXT) k CROSS JOIN ledger_tasks t WHERE t.key = k.key;

-- name: tasks_with_ref
-- A page of the tasks with a reference, of which the index has only the beginning. With a plain
-- `ref = :ref`, SQLite would not use that index.
SELECT number FROM ledger_tasks INDEXED BY ledger_tasks_by_ref
WHERE ref IS NOT NULL AND ref || '' = :ref
  AND substr(ref, 1, 200) = substr(CAST(:ref AS TEXT), 1, 200)
  AND (:any_topic = 1 OR topic = :topic OR coalesce(topic, :topic) IS NULL)
  AND number > :after AND task_id IS NOT NULL AND source = coalesce(:source, source)
  AND coalesce(state, 'unknown') IN (SELECT s.state FROM rows(:states, state TEXT) s)
ORDER BY number LIMIT :limit;

-- name: tasks_with_topic
-- The same for a topic, with any reference or none.
SELECT number FROM ledger_tasks INDEXED BY ledger_tasks_by_topic
WHERE topic IS NOT NULL AND topic || '' = :topic
  AND substr(topic, 1, 200) = substr(CAST(:topic AS TEXT), 1, 200)
  AND (:any_ref = 1 OR ref IS NULL)
  AND number > :after AND task_id IS NOT NULL AND source = coalesce(:source, source)
  AND coalesce(state, 'unknown') IN (SELECT s.state FROM rows(:states, state TEXT) s)
ORDER BY number LIMIT :limit;

-- name: tasks_with_state
-- The same without a label to look up. It reads every task until the page is full.
SELECT number FROM ledger_tasks
WHERE (:any_ref = 1 OR ref IS NULL) AND (:any_topic = 1 OR topic IS NULL)
  AND number > :after AND task_id IS NOT NULL AND source = coalesce(:source, source)
  AND coalesce(state, 'unknown') IN (SELECT s.state FROM rows(:states, state TEXT) s)
ORDER BY number LIMIT :limit;

-- name: tasks_with_batch
-- The same for a batch, in its order.
SELECT t.number FROM ledger_sends s INDEXED BY ledger_sends_by_batch CROSS JOIN ledger_tasks t
WHERE s.batch = :batch AND t.key = s.task_key AND s.place > coalesce((
        SELECT max(l.place) FROM ledger_tasks a CROSS JOIN ledger_sends l INDEXED BY ledger_sends_by_task
        WHERE a.number = :after AND l.task_key = a.key AND l.batch = :batch
    ), 0)
  AND (:any_ref = 1 OR t.ref = :ref OR coalesce(t.ref, :ref) IS NULL)
  AND (:any_topic = 1 OR t.topic = :topic OR coalesce(t.topic, :topic) IS NULL)
  AND t.source = coalesce(:source, t.source)
  AND coalesce(t.state, 'unknown') IN (SELECT n.state FROM rows(:states, state TEXT) n)
ORDER BY s.place LIMIT :limit;
