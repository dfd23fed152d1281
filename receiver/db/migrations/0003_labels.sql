-- Whose credentials the calls about a task use. A one-task token holds it until it meets its task.
ALTER TABLE ledger_tasks ADD COLUMN account TEXT;
ALTER TABLE ledger_tokens ADD COLUMN account TEXT;

-- Why a task is not followed, although its agent may know more. It is too large, for example.
ALTER TABLE ledger_tasks ADD COLUMN error TEXT;
