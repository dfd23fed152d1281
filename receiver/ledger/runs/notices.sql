-- name: task_for_notice
-- What is needed to add a notice to a task.
SELECT number, source, topic, memory FROM ledger_tasks WHERE key = :key;

-- name: count_notice
-- Store the task's state, whose last seq is now the notice's.
UPDATE ledger_tasks SET memory = :memory WHERE number = :task;

-- name: add_notice
-- The row that the runs of a notice belong to.
INSERT INTO ledger_updates (task, seq, id, kind, stale, ambiguous, replaces, received_at, payload)
VALUES (:task, :seq, :id, :kind, 0, 0, 0, :now, :payload);
