-- One row for each key. The text columns hold digests, except state, task_id and answer.
CREATE TABLE guard_keys (
    key TEXT PRIMARY KEY,
    content TEXT NOT NULL,
    credentials TEXT NOT NULL,
    message TEXT NOT NULL,  -- of the message's id, by which its task is looked for
    attempt BIGINT NOT NULL,  -- random, so that only this try can record its outcome
    owner BIGINT NOT NULL,  -- the process that calls the agent
    taken_at DOUBLE PRECISION NOT NULL,
    expires_at DOUBLE PRECISION NOT NULL,
    state TEXT NOT NULL,
    task_id TEXT,
    answer TEXT  -- a message in A2A 1.0 JSON, when the agent answered without a task
) WITHOUT ROWID;

CREATE INDEX guard_keys_by_expiry ON guard_keys (expires_at);
CREATE INDEX guard_keys_by_task ON guard_keys (task_id) WHERE task_id IS NOT NULL;
