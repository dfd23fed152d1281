-- A page of the tasks with a label is read in the order of their numbers. SQLite's indexes end
-- with the number already.
DROP INDEX ledger_tasks_by_ref;
DROP INDEX ledger_tasks_by_topic;
CREATE INDEX ledger_tasks_by_ref ON ledger_tasks (substr(ref, 1, 200), number) WHERE ref IS NOT NULL;
CREATE INDEX ledger_tasks_by_topic ON ledger_tasks (substr(topic, 1, 200), number)
WHERE topic IS NOT NULL;
