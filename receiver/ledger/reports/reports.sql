-- name: report_totals
-- How many tasks, updates and runs there are, without counting their rows.
SELECT name, CAST(sum(value) AS BIGINT) AS total FROM ledger_counts WHERE minute = 0 GROUP BY name;

-- name: report_run_counts
-- Every run that has not succeeded, counted from the index alone.
SELECT state, handler, count(*) AS runs FROM ledger_runs WHERE state <> 'succeeded'
GROUP BY state, handler ORDER BY handler, state;

-- name: report_problems
-- Since when a run has been due, and how many refused bodies are kept.
SELECT
    (SELECT min(CASE WHEN due_at = 0 THEN changed_at ELSE due_at END) FROM ledger_runs
     WHERE ready = 1 AND due_at <= :now AND state IN ('pending', 'retrying')
       AND handler NOT IN (SELECT name FROM ledger_handlers WHERE paused = 1)) AS oldest_due_at,
    (SELECT count(*) FROM ledger_refused) AS refused;

-- name: report_task_problems
-- How many unfinished tasks have each problem. The conditions are those of the next statement.
SELECT count(gone_at) AS gone,
    count(*) FILTER (WHERE overdue_at IS NOT NULL OR deadline_at < :now) AS overdue,
    count(error) AS unfollowed,
    count(*) FILTER (WHERE state IN ('input-required', 'auth-required') AND NOT EXISTS (
        SELECT 1 FROM ledger_sends s WHERE s.reply_to = t.key AND s.state = 'sent'
            AND s.question = (SELECT max(seq) FROM ledger_updates
                              WHERE task = t.number AND kind = 'status' AND stale = 0)
    )) AS questions
FROM ledger_tasks t INDEXED BY ledger_tasks_by_age
WHERE stage = 0 AND task_id IS NOT NULL AND continued_by IS NULL;

-- name: report_unfinished_task_page
-- The numbers of a page of unfinished tasks, newest first. It reads no task that has ended.
SELECT number FROM ledger_tasks t INDEXED BY ledger_tasks_by_age
WHERE stage = 0 AND number < :before AND task_id IS NOT NULL AND continued_by IS NULL
    AND (:gone = 0 OR gone_at IS NOT NULL)
    AND (:overdue = 0 OR overdue_at IS NOT NULL OR deadline_at < :now)
    AND (:unfollowed = 0 OR error IS NOT NULL)
    AND (:questions = 0 OR state IN ('input-required', 'auth-required') AND NOT EXISTS (
        SELECT 1 FROM ledger_sends s WHERE s.reply_to = t.key AND s.state = 'sent'
            AND s.question = (SELECT max(seq) FROM ledger_updates
                              WHERE task = t.number AND kind = 'status' AND stale = 0)
    ))
    AND updated_at <= coalesce(:silent_since, updated_at)
    AND source = coalesce(:source, source)
    AND (CAST(:state AS TEXT) IS NULL OR state = :state)
    AND (CAST(:topic AS TEXT) IS NULL OR topic = :topic)
    AND (CAST(:pattern AS TEXT) IS NULL OR task_id MATCHES :pattern OR ref MATCHES :pattern)
ORDER BY number DESC LIMIT :limit;

-- name: report_task_page
-- The same among all tasks.
SELECT number FROM ledger_tasks
WHERE number < :before AND task_id IS NOT NULL
    AND (CAST(:source AS TEXT) IS NULL OR source = :source)
    AND (CAST(:state AS TEXT) IS NULL OR state = :state)
    AND (CAST(:topic AS TEXT) IS NULL OR topic = :topic)
    AND (CAST(:pattern AS TEXT) IS NULL OR task_id MATCHES :pattern OR ref MATCHES :pattern)
ORDER BY number DESC LIMIT :limit;

-- name: report_tasks
-- The tasks with these numbers, newest first.
SELECT t.number, source, task_id, context_id, ref, state, pruned_at IS NOT NULL AS pruned,
    created_at, heard_at, updated_at, gone_at,
    (SELECT coalesce(max(seq), 0) FROM ledger_updates WHERE task = t.number) AS updates,
    topic, account, deadline_at, overdue_at,
    stage = 0 AND (overdue_at IS NOT NULL OR coalesce(deadline_at < :now, false)) AS overdue,
    error, continued_by
FROM rows(:numbers, number BIGINT) n CROSS JOIN ledger_tasks t
WHERE t.number = n.number ORDER BY t.number DESC;

-- name: report_tasks_by_key
-- The numbers of the tasks with these keys.
SELECT t.number FROM rows(:keys, key TEXT) n CROSS JOIN ledger_tasks t WHERE t.key = n.key;

-- name: report_tasks_by_id
-- The numbers of the tasks of all sources that have this id. It reads the whole table.
SELECT number FROM ledger_tasks WHERE task_id = :task_id;

-- name: report_has_source
-- A row if anything is kept of this source.
SELECT 1 WHERE EXISTS (SELECT 1 FROM ledger_tasks WHERE source = :source)
    OR EXISTS (SELECT 1 FROM ledger_refused WHERE source = :source)
    OR EXISTS (SELECT 1 FROM ledger_sends WHERE source = :source);

-- name: report_updates
-- A page of a task's updates, in arrival order.
SELECT seq, id, kind, state, stale, ambiguous, duplicates, received_at, payload
FROM ledger_updates WHERE task = :task AND seq > :after ORDER BY seq LIMIT :limit;

-- name: report_update_runs
-- The ids of the runs of a range of a task's updates.
SELECT task, seq, handler FROM ledger_runs WHERE task = :task AND seq > :after AND seq <= :last;

-- name: report_update_failures
-- The failed attempts of those runs.
SELECT seq, handler, attempt, failed_at, error, traceback
FROM ledger_failures WHERE task = :task AND seq > :after AND seq <= :last ORDER BY seq, handler, attempt;

-- name: report_run_page
-- The ids of a page of runs in any state, newest task first.
SELECT task, seq, handler FROM ledger_runs r
WHERE task >= :lowest AND (task, seq, handler) < (:task, :seq, :name)
    AND (CAST(:state AS TEXT) IS NULL OR state = :state)
    AND (CAST(:handler AS TEXT) IS NULL OR handler = :handler)
    AND EXISTS (SELECT 1 FROM ledger_tasks WHERE number = r.task
        AND source = coalesce(:source, source) AND (CAST(:task_id AS TEXT) IS NULL OR task_id = :task_id))
ORDER BY task DESC, seq DESC, handler DESC LIMIT :limit;

-- name: report_run_page_in_state
-- The same for one state other than succeeded, in the order of the index that holds just those.
-- With `overdue`, only those that are due and first in their queues, unless their handler is paused.
SELECT task, seq, handler FROM ledger_runs r INDEXED BY ledger_runs_by_state
WHERE state <> 'succeeded' AND state = :state
    AND task >= :lowest AND (task, handler, seq) < (:task, :name, :seq)
    AND (:overdue = 0 OR ready = 1 AND due_at <= :now
        AND handler NOT IN (SELECT name FROM ledger_handlers WHERE paused = 1))
    AND (CAST(:handler AS TEXT) IS NULL OR handler = :handler)
    AND EXISTS (SELECT 1 FROM ledger_tasks WHERE number = r.task
        AND source = coalesce(:source, source) AND (CAST(:task_id AS TEXT) IS NULL OR task_id = :task_id))
ORDER BY task DESC, handler DESC, seq DESC LIMIT :limit;

-- name: report_runs
-- The runs with these ids.
SELECT r.task || '.' || r.seq || '.' || r.handler AS id, r.handler, r.state, r.attempt, r.due_at,
    r.changed_at, t.source, t.task_id,
    (SELECT id FROM ledger_updates u WHERE u.task = r.task AND u.seq = r.seq) AS update_id,
    (SELECT error FROM ledger_failures f WHERE f.task = r.task AND f.seq = r.seq AND f.handler = r.handler
     ORDER BY attempt DESC LIMIT 1) AS error
FROM rows(:ids, task BIGINT, seq BIGINT, handler TEXT) n
CROSS JOIN ledger_runs r CROSS JOIN ledger_tasks t
WHERE r.task = n.task AND r.seq = n.seq AND r.handler = n.handler AND t.number = r.task;

-- name: report_refused
-- A page of refused bodies, newest first, without the bodies.
SELECT number, source, received_at, reason, sender_key, ref, size FROM ledger_refused
WHERE number < :before AND number = coalesce(:number, number) AND source = coalesce(:source, source)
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
