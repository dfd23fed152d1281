-- name: put_dispatcher
-- Store a dispatcher's lock and handlers.
INSERT INTO ledger_dispatchers (owner, lock_number, subscriptions, in_process, joined)
SELECT :owner, :lock_number, :subscriptions, :in_process, coalesce(max(joined), 0) + 1
FROM ledger_dispatchers WHERE true
ON CONFLICT (owner) DO UPDATE
SET lock_number = excluded.lock_number, subscriptions = excluded.subscriptions;

-- name: end_dispatcher
-- A dispatcher has stopped its handlers, so nobody need wait for it to come back.
UPDATE ledger_dispatchers SET lock_number = NULL WHERE owner = :owner;

-- name: remove_dispatcher
-- Forget a dead dispatcher.
DELETE FROM ledger_dispatchers WHERE owner = :owner;

-- name: running_owners
-- The dispatchers that have attempts under way.
SELECT DISTINCT owner FROM ledger_runs INDEXED BY ledger_runs_by_state
WHERE state <> 'succeeded' AND state = 'running';

-- name: attempts_of_owner
-- One dispatcher's attempts under way.
SELECT r.task AS task_number, r.seq, r.handler, r.attempt, r.used, r.extra, r.max_attempts,
    r.at_most_once, r.interruptions, r.isolated, t.key AS task_key, t.source, t.task_id, u.kind,
    u.id AS update_id
FROM ledger_runs r INDEXED BY ledger_runs_by_state
CROSS JOIN ledger_tasks t CROSS JOIN ledger_updates u
WHERE r.state <> 'succeeded' AND r.state = 'running' AND r.owner = :owner
  AND t.number = r.task AND u.task = r.task AND u.seq = r.seq;
