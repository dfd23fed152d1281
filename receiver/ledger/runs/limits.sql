-- name: handler_limits
-- The handlers that have been paused, or have a rate.
SELECT name, paused, next_start_at FROM ledger_handlers;

-- name: running_counts
-- The attempts under way.
SELECT handler, owner, isolated, count(*) AS attempts
FROM ledger_runs INDEXED BY ledger_runs_by_state
WHERE state <> 'succeeded' AND state = 'running' GROUP BY handler, owner, isolated;

-- name: set_next_start
-- When a handler's rate allows its next attempt.
INSERT INTO ledger_handlers (name, next_start_at) VALUES (:name, :at)
ON CONFLICT (name) DO UPDATE SET next_start_at = excluded.next_start_at;

-- name: set_paused
-- Pause or resume a handler.
INSERT INTO ledger_handlers (name, paused) VALUES (:name, :paused)
ON CONFLICT (name) DO UPDATE SET paused = excluded.paused;
