-- name: task_for_notice
-- What is needed to add a notice to a task.
SELECT number, source, topic, memory, task_id, traceparent FROM ledger_tasks WHERE key = :key;

-- name: add_row_for_notice
-- A notice about a send or a batch has no task, so it gets a row like that of an ended one.
INSERT INTO ledger_tasks (key, source, ref, topic, memory, stage, created_at, heard_at,
    updated_at)
VALUES (:key, :source, :ref, :topic, :memory, 1, :now, :now, :now)
RETURNING number, source, topic, memory, task_id, traceparent;

-- name: count_notice
-- Store the task's state, whose last seq is now the notice's.
UPDATE ledger_tasks SET memory = :memory, stage = CASE stage WHEN 2 THEN 1 ELSE stage END
WHERE number = :task;

-- name: add_notice
-- The row that the runs of a notice belong to.
INSERT INTO ledger_updates (task, seq, id, kind, stale, ambiguous, replaces, received_at, payload)
VALUES (:task, :seq, :id, :kind, 0, 0, 0, :now, :payload);
