-- name: report_totals
-- How many tasks, updates and runs there are, without counting their rows.
SELECT name, CAST(sum(value) AS BIGINT) AS total FROM ledger_counts WHERE minute = 0 GROUP BY name;

-- name: report_run_counts
-- Every run that has not succeeded, counted from the index alone.
SELECT state, handler, count(*) AS runs FROM ledger_runs WHERE state <> 'succeeded'
GROUP BY state, handler ORDER BY handler, state;

-- name: report_problems
-- Since when a run has been due, the refused bodies, and the tasks that their agent has forgotten.
SELECT
    (SELECT min(CASE WHEN due_at = 0 THEN changed_at ELSE due_at END) FROM ledger_runs
     WHERE ready = 1 AND due_at <= :now AND state IN ('pending', 'retrying')
       AND handler NOT IN (SELECT name FROM ledger_handlers WHERE paused = 1)) AS oldest_due_at,
    (SELECT count(*) FROM ledger_refused) AS refused,
    (SELECT count(*) FROM ledger_tasks WHERE gone_at IS NOT NULL) AS gone;

-- name: report_tasks
-- A page of tasks, newest first.
SELECT number, source, task_id, context_id, ref, state, pruned_at IS NOT NULL AS pruned,
    created_at, heard_at, gone_at,
    (SELECT coalesce(max(seq), 0) FROM ledger_updates WHERE task = t.number) AS updates,
    topic, deadline_at, overdue_at
FROM ledger_tasks t
WHERE number < :before AND task_id IS NOT NULL
    AND (CAST(:source AS TEXT) IS NULL OR source = :source)
    AND (CAST(:state AS TEXT) IS NULL OR state = :state)
    AND (:gone = 0 OR gone_at IS NOT NULL)
    AND (CAST(:topic AS TEXT) IS NULL OR topic = :topic)
    AND (CAST(:pattern AS TEXT) IS NULL OR task_id MATCHES :pattern OR ref MATCHES :pattern)
ORDER BY number DESC LIMIT :limit;

-- name: report_task
-- One task, with the columns of report_tasks.
SELECT number, source, task_id, context_id, ref, state, pruned_at IS NOT NULL AS pruned,
    created_at, heard_at, gone_at,
    (SELECT coalesce(max(seq), 0) FROM ledger_updates WHERE task = t.number) AS updates,
    topic, deadline_at, overdue_at
FROM ledger_tasks t WHERE number = :task;

-- name: report_task_by_key
-- The number of one source's task.
SELECT number, source FROM ledger_tasks WHERE key = :key;

-- name: report_tasks_by_id
-- The tasks of all sources that have this id. It reads the whole table.
SELECT number, source FROM ledger_tasks WHERE task_id = :task_id ORDER BY source;

-- name: report_has_source
-- A row if anything is kept of this source.
SELECT 1 WHERE EXISTS (SELECT 1 FROM ledger_tasks WHERE source = :source)
    OR EXISTS (SELECT 1 FROM ledger_refused WHERE source = :source);

-- name: report_updates
-- A page of a task's updates, in arrival order.
SELECT seq, id, kind, state, stale, ambiguous, duplicates, received_at, payload
FROM ledger_updates WHERE task = :task AND seq > :after ORDER BY seq LIMIT :limit;

-- name: report_update_runs
-- The runs of a range of a task's updates.
SELECT seq, handler, state, attempt, due_at, changed_at
FROM ledger_runs WHERE task = :task AND seq > :after AND seq <= :last ORDER BY seq, handler;

-- name: report_update_failures
-- The failed attempts of those runs.
SELECT seq, handler, attempt, failed_at, error, traceback
FROM ledger_failures WHERE task = :task AND seq > :after AND seq <= :last ORDER BY seq, handler, attempt;

-- name: report_runs
-- A page of runs in any state, newest task first.
SELECT r.task, r.seq, r.handler, r.state, r.attempt, r.due_at, r.changed_at, t.source, t.task_id,
    (SELECT id FROM ledger_updates u WHERE u.task = r.task AND u.seq = r.seq) AS update_id,
    (SELECT error FROM ledger_failures f WHERE f.task = r.task AND f.seq = r.seq AND f.handler = r.handler
     ORDER BY attempt DESC LIMIT 1) AS error
FROM ledger_runs r CROSS JOIN ledger_tasks t
WHERE t.number = r.task AND r.task >= :lowest
    AND (r.task, r.seq, r.handler) < (:task, :seq, :name)
    AND (CAST(:state AS TEXT) IS NULL OR r.state = :state)
    AND (CAST(:handler AS TEXT) IS NULL OR r.handler = :handler)
    AND (CAST(:source AS TEXT) IS NULL OR t.source = :source)
    AND (CAST(:task_id AS TEXT) IS NULL OR t.task_id = :task_id)
ORDER BY r.task DESC, r.seq DESC, r.handler DESC LIMIT :limit;

-- name: report_runs_in_state
-- The same for one state other than succeeded, in the order of the index that holds just those.
SELECT r.task, r.seq, r.handler, r.state, r.attempt, r.due_at, r.changed_at, t.source, t.task_id,
    (SELECT id FROM ledger_updates u WHERE u.task = r.task AND u.seq = r.seq) AS update_id,
    (SELECT error FROM ledger_failures f WHERE f.task = r.task AND f.seq = r.seq AND f.handler = r.handler
     ORDER BY attempt DESC LIMIT 1) AS error
FROM ledger_runs r CROSS JOIN ledger_tasks t
WHERE t.number = r.task AND r.task >= :lowest
    AND r.state <> 'succeeded' AND r.state = :state
    AND (r.task, r.handler, r.seq) < (:task, :name, :seq)
    AND (CAST(:handler AS TEXT) IS NULL OR r.handler = :handler)
    AND (CAST(:source AS TEXT) IS NULL OR t.source = :source)
    AND (CAST(:task_id AS TEXT) IS NULL OR t.task_id = :task_id)
ORDER BY r.task DESC, r.handler DESC, r.seq DESC LIMIT :limit;

-- name: report_overdue_runs
-- The same for the runs that are due and first in their queues, unless their handler is paused.
SELECT r.task, r.seq, r.handler, r.state, r.attempt, r.due_at, r.changed_at, t.source, t.task_id,
    (SELECT id FROM ledger_updates u WHERE u.task = r.task AND u.seq = r.seq) AS update_id,
    (SELECT error FROM ledger_failures f WHERE f.task = r.task AND f.seq = r.seq AND f.handler = r.handler
     ORDER BY attempt DESC LIMIT 1) AS error
FROM ledger_runs r INDEXED BY ledger_runs_ready CROSS JOIN ledger_tasks t
WHERE t.number = r.task AND r.task >= :lowest
    AND r.ready = 1 AND r.due_at <= :now AND r.state IN ('pending', 'retrying')
    AND r.handler NOT IN (SELECT name FROM ledger_handlers WHERE paused = 1)
    AND (r.task, r.seq, r.handler) < (:task, :seq, :name)
    AND (CAST(:state AS TEXT) IS NULL OR r.state = :state)
    AND (CAST(:handler AS TEXT) IS NULL OR r.handler = :handler)
    AND (CAST(:source AS TEXT) IS NULL OR t.source = :source)
    AND (CAST(:task_id AS TEXT) IS NULL OR t.task_id = :task_id)
ORDER BY r.task DESC, r.seq DESC, r.handler DESC LIMIT :limit;

-- name: report_refused
-- A page of refused bodies, newest first, without the bodies.
SELECT number, source, received_at, reason, sender_key, ref, size FROM ledger_refused
WHERE number < :before AND (CAST(:source AS TEXT) IS NULL OR source = :source)
ORDER BY number DESC LIMIT :limit;

-- name: report_refused_body
-- One refused body.
SELECT body FROM ledger_refused WHERE number = :number;

-- name: report_traffic
-- Deliveries by result, in steps of some minutes from the first one on.
SELECT (minute - :first) / :step AS step, name, CAST(sum(value) AS BIGINT) AS total
FROM ledger_counts WHERE minute >= :first AND minute <= :last GROUP BY 1, 2;

-- name: report_size [sqlite]
-- The bytes of the ledger's file, once its log is written back.
SELECT page_count * page_size FROM pragma_page_count(), pragma_page_size();

-- name: report_size [postgresql]
-- The bytes of the tables in the ledger's schema, with their indexes.
SELECT CAST(sum(pg_total_relation_size(oid)) AS BIGINT) FROM pg_class
WHERE relkind = 'r'
    AND relnamespace = (SELECT relnamespace FROM pg_class WHERE oid = to_regclass('ledger_tasks'));
