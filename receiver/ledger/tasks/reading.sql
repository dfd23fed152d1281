-- name: task_progress
-- What decides whether waiting for a task is over.
SELECT t.number, t.source, t.memory, t.held_until, t.gone_at, t.pruned_at, EXISTS (
    SELECT 1 FROM ledger_runs r INDEXED BY ledger_runs_by_state
    WHERE r.state <> 'succeeded' AND r.state IN ('pending', 'running', 'retrying')
      AND r.task = t.number
) AS has_open_runs
FROM ledger_tasks t WHERE t.key = :key;

-- name: updates_after
-- A page of a task's updates, without the notices that share their table.
SELECT seq, id, stale, ambiguous, payload FROM ledger_updates
WHERE task = :task AND seq > :after AND kind IN ('status', 'artifact', 'message')
ORDER BY seq LIMIT :limit;

-- name: update_id_at
-- The id of the update at one place in a task.
SELECT id FROM ledger_updates WHERE task = :task AND seq = :seq;

-- name: update_position
-- The place of an update in its task.
SELECT u.seq FROM ledger_tasks t CROSS JOIN ledger_updates u
WHERE t.key = :key AND u.task = t.number AND u.id = :id;

-- name: sources_of_keys
-- The sources of those of these tasks that exist.
SELECT t.source FROM rows(:keys, key TEXT) k CROSS JOIN ledger_tasks t WHERE t.key = k.key;

-- name: tasks_with_ref
-- The tasks whose reference begins as this one does. The caller compares the rest.
SELECT key, source, ref, topic, state, held_until FROM ledger_tasks INDEXED BY ledger_tasks_by_ref
WHERE ref IS NOT NULL AND substr(ref, 1, 200) = substr(CAST(:ref AS TEXT), 1, 200)
  AND task_id IS NOT NULL
ORDER BY number;

-- name: tasks_with_topic
-- The same for a topic.
SELECT key, source, ref, topic, state, held_until FROM ledger_tasks INDEXED BY ledger_tasks_by_topic
WHERE topic IS NOT NULL AND substr(topic, 1, 200) = substr(CAST(:topic AS TEXT), 1, 200)
  AND task_id IS NOT NULL
ORDER BY number;

-- name: tasks_in_states
-- The tasks in some states, of one source or of all. This reads every task.
SELECT key, source, ref, topic, state, held_until FROM ledger_tasks
WHERE task_id IS NOT NULL AND source = coalesce(:source, source)
  AND coalesce(state, 'unknown') IN (SELECT s.state FROM rows(:states, state TEXT) s)
ORDER BY number;
