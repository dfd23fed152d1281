-- 1: the ledger was restored from a backup in which this task or its runs were unfinished.
ALTER TABLE ledger_tasks ADD COLUMN restored BIGINT NOT NULL DEFAULT 0;
-- 1: an operator has retried the run since the last restore.
ALTER TABLE ledger_runs ADD COLUMN approved BIGINT NOT NULL DEFAULT 0;
