-- name: followed_tasks
-- The tasks with these keys.
SELECT task_id, context_id, state, follow, reconciles, quiet_for, heard_at, gone_at,
    error, memory, ref, topic, deadline_at, traceparent, account
FROM rows(:keys, wanted TEXT) w CROSS JOIN ledger_tasks t WHERE t.key = w.wanted;

-- name: next_task
-- The task that continues this one.
SELECT continued_by FROM ledger_tasks WHERE key = :key AND continued_by IS NOT NULL;

-- name: unfinished_tasks
-- The tasks of a source that its agent may know more about.
SELECT task_id, context_id, state, follow, reconciles, quiet_for, heard_at, gone_at,
    error, memory, ref, topic, deadline_at, traceparent, account
FROM ledger_tasks
WHERE stage = 0 AND source = :source AND task_id IS NOT NULL AND continued_by IS NULL;

-- name: count_followed
-- How many tasks of a source have a next turn, up to a limit.
SELECT count(*) FROM (
    SELECT 1 FROM ledger_tasks WHERE source = :source AND reconcile_at IS NOT NULL LIMIT :limit
) w;

-- name: latest_due_tasks
-- The tasks whose turn came last, so that a new task or an ending need not wait behind a backlog.
SELECT key FROM ledger_tasks
WHERE source = :source AND reconcile_at IS NOT NULL AND reconcile_at <= :now
ORDER BY reconcile_at DESC LIMIT :limit;

-- name: earliest_due_tasks
-- The tasks that have waited longest for their turn.
SELECT key FROM ledger_tasks
WHERE source = :source AND reconcile_at IS NOT NULL AND reconcile_at <= :now
ORDER BY reconcile_at LIMIT :limit;

-- name: next_turn_at
-- When the next task of a source falls due.
SELECT reconcile_at FROM ledger_tasks
WHERE source = :source AND reconcile_at IS NOT NULL AND reconcile_at > :after
ORDER BY reconcile_at LIMIT 1;

-- name: begin_turns
-- Move due tasks' turns on. An ended task gets another only while its runs wait for the answer.
UPDATE ledger_tasks
SET reconciles = reconciles + 1, quiet_for = n.quiet,
    reconcile_at = CASE WHEN stage = 0 OR held_until > :now THEN n.due END
FROM rows(:turns, task_key TEXT, due DOUBLE PRECISION, quiet DOUBLE PRECISION) n
WHERE ledger_tasks.key = n.task_key AND reconcile_at <= :now
RETURNING key;

-- name: set_turns
-- Set unfinished tasks' next turns. The "+ 0" keeps SQLite on the index of keys.
UPDATE ledger_tasks
SET reconciles = reconciles + 1, quiet_for = n.quiet, reconcile_at = n.due
FROM rows(:turns, task_key TEXT, due DOUBLE PRECISION, quiet DOUBLE PRECISION) n
WHERE ledger_tasks.key = n.task_key AND stage + 0 = 0 AND continued_by IS NULL;

-- name: expect_updates
-- Start the backoff afresh, with a turn by `due`. A task whose pushes arrive keeps its slow turn.
UPDATE ledger_tasks
SET follow = coalesce(follow, n.updates), reconciles = 0,
    reconcile_at = CASE
        WHEN reconcile_at < n.due THEN reconcile_at
        WHEN coalesce(follow, n.updates, 'push') = 'push' AND reconciles = 0 AND EXISTS (
            SELECT 1 FROM ledger_agents a
            WHERE a.source = ledger_tasks.source AND a.pushes_to IS NOT NULL
        ) THEN coalesce(reconcile_at, n.due)
        ELSE n.due
    END
FROM rows(:tasks, task_key TEXT, updates TEXT, due DOUBLE PRECISION) n
WHERE key = n.task_key AND stage + 0 = 0 AND gone_at IS NULL AND error IS NULL
RETURNING source;

-- name: rely_on_pushes
-- A push has arrived for a task that was streamed, so it must not be streamed again.
UPDATE ledger_tasks SET follow = NULL WHERE key = :key;

-- name: continue_task
-- The agent has answered a reply with another task, which takes this one's place.
UPDATE ledger_tasks SET continued_by = :task_id, reconcile_at = NULL, deadline_at = NULL
WHERE key = :key;

-- name: mark_gone
-- The agent does not know an unfinished task. It gets no turn before the next start.
UPDATE ledger_tasks SET gone_at = coalesce(gone_at, :now), reconcile_at = NULL
WHERE key = :key AND stage = 0;

-- name: stop_following
-- A task cannot be fetched. It gets no turn before the next start.
UPDATE ledger_tasks SET error = :error, reconcile_at = NULL WHERE key = :key;

-- name: mark_found
-- A task that was gone, or could not be fetched, has been fetched.
UPDATE ledger_tasks
SET gone_at = NULL, error = NULL,
    reconcile_at = CASE WHEN stage = 0 THEN coalesce(reconcile_at, :now) ELSE reconcile_at END
WHERE key = :key AND (gone_at IS NOT NULL OR error IS NOT NULL);

-- name: shorten_hold
-- The agent cannot give an ended task's result.
UPDATE ledger_tasks SET held_until = :until WHERE key = :key AND held_until > :until
RETURNING number;

-- name: next_deadlines
-- The tasks of a source that are not overdue yet. A task that is gone is due at once.
SELECT task_id, coalesce(gone_at, deadline_at) AS due_at
FROM ledger_tasks INDEXED BY ledger_tasks_by_deadline
WHERE stage = 0 AND overdue_at IS NULL AND coalesce(gone_at, deadline_at) IS NOT NULL
  AND source = :source AND task_id IS NOT NULL
ORDER BY coalesce(gone_at, deadline_at) LIMIT :limit;

-- name: mark_overdue
-- Mark a task as overdue, once: it is unfinished at its deadline, or cannot be fetched.
UPDATE ledger_tasks SET overdue_at = :now
WHERE key = :key AND overdue_at IS NULL
  AND (error IS NOT NULL OR (stage = 0 AND coalesce(gone_at, deadline_at) <= :now));

-- name: all_agents
-- How every source's agent is reached, and what is wrong.
SELECT source, name, binding, version, updates, last_error, failing_since FROM ledger_agents
ORDER BY source;

-- name: agent_profile
-- What was last learned about one agent.
SELECT profile FROM ledger_agents WHERE source = :source;

-- name: save_agent_profile
-- Replace what is known about one agent.
INSERT INTO ledger_agents (source, profile, name, binding, version, updates)
VALUES (:source, :profile, :name, :binding, :version, :updates)
ON CONFLICT (source) DO UPDATE
SET profile = excluded.profile, name = excluded.name, binding = excluded.binding,
    version = excluded.version, updates = excluded.updates;

-- name: agent_is_failing
-- Whether the last call to an agent has failed.
SELECT 1 FROM ledger_agents WHERE source = :source AND last_error IS NOT NULL;

-- name: note_agent_failure
-- Keep the latest error, and the time of the first in a row.
INSERT INTO ledger_agents (source, last_error, failing_since) VALUES (:source, :error, :now)
ON CONFLICT (source) DO UPDATE
SET last_error = excluded.last_error,
    failing_since = coalesce(ledger_agents.failing_since, excluded.failing_since);

-- name: note_agent_success
-- A call has succeeded.
UPDATE ledger_agents SET last_error = NULL, failing_since = NULL WHERE source = :source;

-- name: agent_pushes_to
-- The process that has received an agent's pushes.
SELECT pushes_to FROM ledger_agents WHERE source = :source AND pushes_to IS NOT NULL;

-- name: note_agent_pushes
-- Name that process, or none.
INSERT INTO ledger_agents (source, pushes_to) VALUES (:source, :owner)
ON CONFLICT (source) DO UPDATE SET pushes_to = excluded.pushes_to;
