-- 1: the ledger was restored from a backup in which this task or its runs were unfinished.
ALTER TABLE ledger_tasks ADD COLUMN restored BIGINT NOT NULL DEFAULT 0;
-- 1: an operator has retried the run since the last restore.
ALTER TABLE ledger_runs ADD COLUMN approved BIGINT NOT NULL DEFAULT 0;

-- The handlers of each app, as its last start had them. They get runs while no process of it lives.
CREATE TABLE ledger_apps (
    name TEXT PRIMARY KEY,
    subscriptions TEXT NOT NULL      -- JSON of runs.model.Policy
) WITHOUT ROWID;
-- Earlier formats knew no apps. The next start that has one of these handlers takes it over.
INSERT INTO ledger_apps (name, subscriptions)
SELECT '(unnamed) ' || CAST(owner AS TEXT), subscriptions FROM ledger_dispatchers;

-- The lock that shows the dispatcher to be alive. It changes with a reconnection, while `owner`
-- stays. NULL: its process has ended.
ALTER TABLE ledger_dispatchers ADD COLUMN lock_number BIGINT;
ALTER TABLE ledger_dispatchers DROP COLUMN announced;
