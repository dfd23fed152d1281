-- Part of the first schema: what keeps the reports quick on a large ledger.

CREATE INDEX tasks_gone ON tasks (number) WHERE gone_at IS NOT NULL;
