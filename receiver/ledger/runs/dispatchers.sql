-- name: stored_policies
-- The handlers of every dispatcher, as JSON.
SELECT subscriptions FROM ledger_dispatchers;

-- name: dispatchers
-- Every dispatcher that is alive, or is dead and has not been replaced.
SELECT owner, subscriptions, joined, announced, in_process FROM ledger_dispatchers;

-- name: announce_dispatcher
-- Store a dispatcher's handlers, as the latest that any has stored.
INSERT INTO ledger_dispatchers (owner, subscriptions, in_process, joined, announced)
SELECT :owner, :subscriptions, :in_process, n.place, n.place
FROM (SELECT coalesce(max(announced), 0) + 1 AS place FROM ledger_dispatchers) n WHERE true
ON CONFLICT (owner) DO UPDATE
SET subscriptions = excluded.subscriptions, announced = excluded.announced;

-- name: shrink_dispatcher
-- Keep only some of a dead dispatcher's handlers.
UPDATE ledger_dispatchers SET subscriptions = :subscriptions WHERE owner = :owner;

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
