-- Indexes for deadlines, and for finding tasks by their labels.

CREATE INDEX ledger_tasks_by_deadline ON ledger_tasks (source, coalesce(gone_at, deadline_at))
WHERE stage = 0 AND overdue_at IS NULL AND coalesce(gone_at, deadline_at) IS NOT NULL;

-- Only the start of a label is indexed, because PostgreSQL limits the size of an index entry.
CREATE INDEX ledger_tasks_by_ref ON ledger_tasks (substr(ref, 1, 200)) WHERE ref IS NOT NULL;
CREATE INDEX ledger_tasks_by_topic ON ledger_tasks (substr(topic, 1, 200)) WHERE topic IS NOT NULL;
