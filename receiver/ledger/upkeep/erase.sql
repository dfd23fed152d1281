-- name: task_to_erase
-- One source's task.
SELECT number, key, source, task_id, ref FROM ledger_tasks WHERE key = :key;

-- name: tasks_to_erase_by_id
-- The tasks of all sources that have this id. It reads the whole table.
SELECT number, key, source, task_id, ref FROM ledger_tasks WHERE task_id = :task_id ORDER BY source;

-- name: tasks_to_erase_by_ref
-- The tasks with a reference, and the messages with it that have no task.
SELECT number, key, source, task_id, ref FROM ledger_tasks INDEXED BY ledger_tasks_by_ref
WHERE ref IS NOT NULL AND substr(ref, 1, 200) = substr(CAST(:ref AS TEXT), 1, 200)
  AND ref || '' = :ref AND source = coalesce(:source, source)
ORDER BY number;

-- name: unfinished_runs_to_erase
-- The runs of some tasks that have neither succeeded nor been discarded.
SELECT r.task, r.handler, r.state FROM rows(:tasks, task BIGINT) n CROSS JOIN ledger_runs r
WHERE r.task = n.task AND r.state NOT IN ('succeeded', 'discarded');

-- name: refused_to_erase
-- The refused bodies of one source, or of all, without their content.
SELECT number, source, ref FROM ledger_refused WHERE source = coalesce(:source, source);

-- name: sends_to_erase
-- The sends with a reference, or of some tasks. It reads the whole table.
SELECT source, coalesce(name, key) FROM ledger_sends
WHERE (ref = :ref AND source = coalesce(:source, source))
   OR task_key IN (SELECT k.key FROM rows(:keys, key TEXT) k)
   OR reply_to IN (SELECT k.key FROM rows(:keys, key TEXT) k);

-- name: send_failures_to_erase
-- The notices of failed sends, each of which has a row of its own. It reads the whole table.
SELECT t.number, t.key, t.source, t.task_id, t.ref, u.payload
FROM ledger_tasks t CROSS JOIN ledger_updates u
WHERE t.task_id IS NULL AND u.task = t.number AND u.kind = 'send_failure';

-- name: erase_enqueued
-- The documents with a reference that wait to become sends. It reads the whole table.
DELETE FROM ledger_enqueued WHERE ref = :ref AND source = coalesce(:source, source);

-- name: erase_ref_from_tokens
-- Take a reference off its one-task tokens, also off those that no task has used. It reads the
-- whole table.
UPDATE ledger_tokens SET ref = NULL WHERE ref = :ref AND source = coalesce(:source, source);

-- name: erase_labels
-- Take the reference and the trace off some tasks, and end whatever they wait for.
UPDATE ledger_tasks SET ref = NULL, traceparent = NULL, deadline_at = NULL, held_until = NULL,
    gone_at = NULL
WHERE number IN (SELECT n.task FROM rows(:tasks, task BIGINT) n);

-- name: erase_tokens_labels
-- The same for their one-task tokens, and for those of their sends' other tries.
UPDATE ledger_tokens SET ref = NULL, traceparent = NULL, deadline_at = NULL
WHERE task IN (SELECT n.task FROM rows(:tasks, task BIGINT) n) OR send IN (
    SELECT s.key FROM ledger_sends s, ledger_tasks t
    WHERE s.task_key = t.key AND t.number IN (SELECT n.task FROM rows(:tasks, task BIGINT) n)
);
