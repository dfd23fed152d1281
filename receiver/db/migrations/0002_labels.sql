-- What the caller says about a task. A one-task token holds these until it meets its task.

ALTER TABLE ledger_tasks ADD COLUMN topic TEXT;
ALTER TABLE ledger_tasks ADD COLUMN deadline_at DOUBLE PRECISION;
ALTER TABLE ledger_tasks ADD COLUMN traceparent TEXT;
-- When its deadline passed, or its agent lost it, before it ended.
ALTER TABLE ledger_tasks ADD COLUMN overdue_at DOUBLE PRECISION;
-- Until when an ended task waits for artifacts that may still be on their way.
ALTER TABLE ledger_tasks ADD COLUMN held_until DOUBLE PRECISION;

ALTER TABLE ledger_tokens ADD COLUMN topic TEXT;
ALTER TABLE ledger_tokens ADD COLUMN deadline_at DOUBLE PRECISION;
ALTER TABLE ledger_tokens ADD COLUMN traceparent TEXT;
