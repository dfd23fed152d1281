-- name: finish_attempts
-- running -> its outcome, if the run is still at that attempt
UPDATE ledger_runs
SET state = n.state, used = n.used, due_at = n.due_at, extra = 0, changed_at = :now,
    interruptions = n.interruptions, isolated = n.isolated,
    owner = NULL, max_attempts = NULL, at_most_once = NULL
FROM rows(:outcomes, task BIGINT, seq BIGINT, handler TEXT, attempt BIGINT, owner BIGINT,
    state TEXT, used BIGINT, due_at DOUBLE PRECISION, interruptions BIGINT, isolated BIGINT) n
WHERE ledger_runs.task = n.task AND ledger_runs.seq = n.seq AND ledger_runs.handler = n.handler
  AND ledger_runs.attempt = n.attempt AND ledger_runs.owner = n.owner;

-- name: add_failures
-- Keep what went wrong.
INSERT INTO ledger_failures (task, seq, handler, attempt, failed_at, error, traceback)
SELECT n.task, n.seq, n.handler, n.attempt, :now, n.error, n.traceback
FROM rows(:failures, task BIGINT, seq BIGINT, handler TEXT, attempt BIGINT, error TEXT,
    traceback TEXT) n;

-- name: trim_failures
-- Drop all but the last failures of one run.
DELETE FROM ledger_failures WHERE task = :task AND seq = :seq AND handler = :handler
  AND attempt <= (
    SELECT attempt FROM ledger_failures WHERE task = :task AND seq = :seq AND handler = :handler
    ORDER BY attempt DESC LIMIT 1 OFFSET :keep
  );
