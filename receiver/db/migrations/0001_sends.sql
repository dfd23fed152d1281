-- Sends and replies, one row for each key. The row is made before the agent is called.

CREATE TABLE ledger_sends (
    key TEXT PRIMARY KEY,            -- digest of source, kind (send or reply) and the caller's key
    content TEXT NOT NULL,           -- digest of what is sent
    task_key TEXT,                   -- ledger_tasks.key, once the task is known
    question BIGINT,                 -- a reply: the seq of the status that it answers
    tries BIGINT NOT NULL,
    busy_until DOUBLE PRECISION NOT NULL,  -- until then the last try may still come good
    answer TEXT,                     -- JSON. NULL until the agent is known to have the message
    changed_at DOUBLE PRECISION NOT NULL
) WITHOUT ROWID;
CREATE INDEX ledger_sends_by_age ON ledger_sends (changed_at);
CREATE INDEX ledger_sends_by_question ON ledger_sends (task_key, question) WHERE question IS NOT NULL;
