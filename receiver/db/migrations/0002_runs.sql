-- Crash handling, limits and pausing.

-- How many of the run's last attempts, in a row, ended with the death of their process.
ALTER TABLE ledger_runs ADD COLUMN interruptions BIGINT NOT NULL DEFAULT 0;
-- 1: the run may be causing those deaths, so its next attempt runs alone.
ALTER TABLE ledger_runs ADD COLUMN isolated BIGINT NOT NULL DEFAULT 0;
CREATE INDEX ledger_runs_isolated ON ledger_runs (due_at) WHERE ready = 1 AND isolated = 1;

-- The order in which dispatchers first, and last, stored their handlers.
ALTER TABLE ledger_dispatchers ADD COLUMN joined BIGINT NOT NULL DEFAULT 0;
ALTER TABLE ledger_dispatchers ADD COLUMN announced BIGINT NOT NULL DEFAULT 0;
-- 1: it runs handlers in its own process, so a handler can kill it.
ALTER TABLE ledger_dispatchers ADD COLUMN in_process BIGINT NOT NULL DEFAULT 1;

-- A row for each handler that has been paused, or has a rate.
CREATE TABLE ledger_handlers (
    name TEXT PRIMARY KEY,
    paused BIGINT NOT NULL DEFAULT 0,
    next_start_at DOUBLE PRECISION NOT NULL DEFAULT 0  -- when its rate allows the next attempt
) WITHOUT ROWID;
