-- name: task_by_key
-- One task's row.
SELECT number, source, task_id, context_id, ref, topic, account, memory, held_until, pruned_at,
    overdue_at, gone_at, error
FROM ledger_tasks WHERE key = :key;

-- name: tasks_by_number
-- The same for several tasks.
SELECT t.number, t.source, t.task_id, t.context_id, t.ref, t.topic, t.account, t.memory,
    t.held_until, t.pruned_at, t.overdue_at, t.gone_at, t.error
FROM rows(:numbers, number BIGINT) n CROSS JOIN ledger_tasks t WHERE t.number = n.number
ORDER BY t.number;

-- name: task_content
-- The artifact updates, the questions and the current status of some tasks, after some point.
SELECT u.task, u.seq, u.id, u.stale, u.ambiguous, u.replaces, u.payload
FROM rows(:tasks, task BIGINT, known BIGINT, status BIGINT) t CROSS JOIN ledger_updates u
WHERE u.task = t.task AND u.seq > t.known AND u.stale = 0
  AND (u.kind = 'artifact' OR u.seq = t.status
       OR (u.kind = 'status' AND u.state IN ('input-required', 'auth-required')))
ORDER BY u.task, u.seq;

-- name: last_statuses_with_parts
-- The last statuses after some point whose messages have parts, the newest first.
SELECT task, seq, id, stale, ambiguous, replaces, payload FROM ledger_updates
WHERE task = :task AND seq > :after AND kind = 'status' AND payload LIKE '%"parts":[{%'
ORDER BY seq DESC LIMIT :limit;

-- name: task_details
-- Ranges of tasks' metadata (position 0) and history.
SELECT d.task, d.position, d.payload
FROM rows(:ranges, task BIGINT, low BIGINT, high BIGINT) r CROSS JOIN ledger_details d
WHERE d.task = r.task AND d.position BETWEEN r.low AND r.high
ORDER BY d.task, d.position;
