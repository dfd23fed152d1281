-- name: runs_of_updates
-- The runs that the answers to duplicates report on.
SELECT r.task, r.seq, r.handler, r.state
FROM rows(:updates, task BIGINT, seq BIGINT) n CROSS JOIN ledger_runs r
WHERE r.task = n.task AND r.seq = n.seq;

-- name: wake_runs
-- retrying, failed -> retrying now, with an attempt that does not count
UPDATE ledger_runs
SET state = 'retrying', extra = 1, changed_at = :now,
    due_at = CASE WHEN due_at < :now THEN due_at ELSE :now END
FROM rows(:runs, task BIGINT, seq BIGINT, handler TEXT) n
WHERE ledger_runs.task = n.task AND ledger_runs.seq = n.seq AND ledger_runs.handler = n.handler
  AND ledger_runs.state IN ('retrying', 'failed');

-- name: release_runs
-- The agent has told how its task ended, so the runs that waited for that may go.
UPDATE ledger_runs SET deferred = 0, due_at = :now
WHERE state <> 'succeeded' AND state = 'pending' AND task = :task AND deferred = 1
RETURNING handler;

-- name: hasten_runs
-- The artifacts that an ending overtook have come, so its runs wait less.
UPDATE ledger_runs SET due_at = :due_at
WHERE state <> 'succeeded' AND state = 'pending' AND task = :task AND deferred = 1
RETURNING handler;
