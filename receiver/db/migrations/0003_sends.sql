-- The outbox: one row for each send or reply. ledger/sends/model.py describes the states.

CREATE TABLE ledger_outbox (
    number INTEGER_KEY,
    key TEXT NOT NULL UNIQUE,        -- digest of source, kind (send or reply) and the caller's key
    name TEXT,                       -- the caller's key. NULL: erased, or from an earlier format
    source TEXT NOT NULL,            -- empty if an earlier format did not tell it
    content TEXT NOT NULL,           -- digest of what is sent
    ref TEXT,
    topic TEXT,
    deadline_at DOUBLE PRECISION,
    traceparent TEXT,
    account TEXT NOT NULL DEFAULT '',
    context_id TEXT,
    reply_to TEXT,                   -- a reply: the key of the task that has asked
    question BIGINT,                 -- a reply: the seq of the status that it answers
    state TEXT NOT NULL,
    owner BIGINT,                    -- the process that is making a call, or whose caller waits
    tries BIGINT NOT NULL DEFAULT 0,
    refusals BIGINT NOT NULL DEFAULT 0,  -- tries that certainly started nothing
    resends BIGINT NOT NULL DEFAULT 0,   -- how often a person has sent it again while it was unsure
    try_id TEXT,                     -- names the latest try
    follow TEXT,                     -- how the latest try has asked for updates
    due_at DOUBLE PRECISION NOT NULL DEFAULT 0,  -- queued: the next try. Unsure: the next search
    expires_at DOUBLE PRECISION,     -- when it is refused, if it is still queued
    tried_at DOUBLE PRECISION,       -- the first try
    unsure_at DOUBLE PRECISION,      -- when it became unsure. It is never refused after that
    repeat_as TEXT,                  -- the agent recognises a repeat with these credentials (digest)
    repeat_until DOUBLE PRECISION,   -- and until then
    reported BIGINT NOT NULL DEFAULT 0,  -- 1: a caller or the handlers were told that it has failed
    restored BIGINT NOT NULL DEFAULT 0,  -- 1: it was open in the backup that this ledger comes from
    error TEXT,
    task_key TEXT,                   -- ledger_tasks.key, once it is sent
    answer TEXT,                     -- JSON: task id, context id and message
    queued_at DOUBLE PRECISION NOT NULL,
    changed_at DOUBLE PRECISION NOT NULL,
    request TEXT                     -- JSON. NULL once it is pruned or erased
);

INSERT INTO ledger_outbox (key, source, content, ref, topic, deadline_at, traceparent, reply_to,
    question, state, tries, refusals, follow, tried_at, unsure_at, reported, error, task_key, answer,
    queued_at, changed_at)
SELECT s.key, coalesce(k.source, t.source, ''), s.content,
    k.ref, k.topic, k.deadline_at, k.traceparent,
    CASE WHEN s.question IS NOT NULL OR s.answer IS NULL THEN s.task_key END,
    s.question,
    CASE WHEN s.answer IS NOT NULL THEN 'sent' WHEN s.tries > s.refusals THEN 'unsure'
        ELSE 'refused' END,
    s.tries, s.refusals, 'push', coalesce(k.created_at, s.changed_at),
    CASE WHEN s.answer IS NULL AND s.tries > s.refusals THEN s.changed_at END,
    1,
    CASE WHEN s.answer IS NULL THEN 'an earlier version kept neither its content nor its error' END,
    CASE WHEN s.answer IS NOT NULL THEN s.task_key END,
    s.answer, s.changed_at, s.changed_at
FROM ledger_sends s
LEFT JOIN ledger_tasks t ON t.key = s.task_key
LEFT JOIN ledger_tokens k ON k.hash = (
    SELECT f.hash FROM ledger_tokens f WHERE f.send = s.key ORDER BY f.created_at LIMIT 1
)
ORDER BY s.changed_at;

DROP TABLE ledger_sends;
ALTER TABLE ledger_outbox RENAME TO ledger_sends;

CREATE INDEX ledger_sends_by_state ON ledger_sends (state, number) WHERE state <> 'sent';
CREATE INDEX ledger_sends_queued ON ledger_sends (source, account, due_at, number)
WHERE state = 'queued' AND owner IS NULL;
CREATE INDEX ledger_sends_expiring ON ledger_sends (source, expires_at)
WHERE state = 'queued' AND owner IS NULL AND expires_at IS NOT NULL;
CREATE INDEX ledger_sends_unsure ON ledger_sends (source, due_at) WHERE state = 'unsure';
CREATE INDEX ledger_sends_owned ON ledger_sends (source, owner) WHERE owner IS NOT NULL;
CREATE INDEX ledger_sends_by_task ON ledger_sends (task_key) WHERE task_key IS NOT NULL;
CREATE INDEX ledger_sends_by_question ON ledger_sends (reply_to, question) WHERE reply_to IS NOT NULL;
CREATE INDEX ledger_sends_by_age ON ledger_sends (changed_at) WHERE state IN ('sent', 'discarded');
CREATE INDEX ledger_sends_to_prune ON ledger_sends (changed_at)
WHERE state IN ('sent', 'discarded') AND request IS NOT NULL;

INSERT INTO ledger_counts (minute, name, shard, value)
SELECT 0, 'sends', 0, n.sends FROM (SELECT count(*) AS sends FROM ledger_sends) n WHERE n.sends > 0;

-- The process that has received a push from this agent. NULL: no live process has.
ALTER TABLE ledger_agents ADD COLUMN pushes_to BIGINT;
ALTER TABLE ledger_agents DROP COLUMN pushes_arrive;
-- When the source's `send_rate` allows the next send.
ALTER TABLE ledger_agents ADD COLUMN next_send_at DOUBLE PRECISION NOT NULL DEFAULT 0;

-- The id of the task with which the agent has answered a reply to this one.
ALTER TABLE ledger_tasks ADD COLUMN continued_by TEXT;
