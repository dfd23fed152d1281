-- Part of the first schema: what keeps the reports quick on a large ledger.

CREATE INDEX ledger_tasks_gone ON ledger_tasks (number) WHERE gone_at IS NOT NULL;
