-- name: running_runs
-- Every attempt under way, with its owner.
SELECT r.task, r.seq, r.handler, r.attempt, r.owner, t.key, r.used, r.extra, r.max_attempts,
    r.at_most_once
FROM ledger_runs r INDEXED BY ledger_runs_by_state CROSS JOIN ledger_tasks t
WHERE r.state <> 'succeeded' AND r.state = 'running' AND t.number = r.task;

-- name: dispatchers
-- The handlers of every dispatcher, alive or not yet replaced.
SELECT owner, subscriptions FROM ledger_dispatchers;

-- name: add_dispatcher
-- Announce a dispatcher's handlers.
INSERT INTO ledger_dispatchers (owner, subscriptions) VALUES (:owner, :subscriptions)
ON CONFLICT (owner) DO UPDATE SET subscriptions = excluded.subscriptions;

-- name: remove_dispatchers
-- Forget dead dispatchers.
DELETE FROM ledger_dispatchers WHERE owner IN (SELECT d.owner FROM rows(:owners, owner BIGINT) d);
