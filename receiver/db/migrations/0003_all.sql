-- Tasks and their intake
-- ----------------------

-- When the task's last new update was recorded. Unlike `heard_at`, no poll or duplicate moves it.
ALTER TABLE ledger_tasks ADD COLUMN updated_at DOUBLE PRECISION NOT NULL DEFAULT 0;
UPDATE ledger_tasks SET updated_at = coalesce(
    (SELECT u.received_at FROM ledger_updates u WHERE u.task = ledger_tasks.number
     ORDER BY u.seq DESC LIMIT 1),
    heard_at
);

-- The bytes that count towards the limit for one task. What older formats stored does not.
ALTER TABLE ledger_tasks ADD COLUMN size BIGINT NOT NULL DEFAULT 0;

-- The names under which the ledger was opened, so that it finds the spool and the token that it
-- had at an earlier address.
CREATE TABLE ledger_names (name TEXT PRIMARY KEY) WITHOUT ROWID;

-- The tokens that the replicas have generated for the default source. Each accepts them all.
CREATE TABLE ledger_generated_tokens (hash TEXT PRIMARY KEY) WITHOUT ROWID;

-- Whose credentials the calls about a task use. A one-task token holds it until it meets its task.
ALTER TABLE ledger_tasks ADD COLUMN account TEXT;
ALTER TABLE ledger_tokens ADD COLUMN account TEXT;

-- Why a task is not followed, although its agent may know more. It is too large, for example.
ALTER TABLE ledger_tasks ADD COLUMN error TEXT;


-- Runs
-- ----

-- 1: the ledger was restored from a backup in which this task or its runs were unfinished.
ALTER TABLE ledger_tasks ADD COLUMN restored BIGINT NOT NULL DEFAULT 0;
-- 1: an operator has retried the run since the last restore.
ALTER TABLE ledger_runs ADD COLUMN approved BIGINT NOT NULL DEFAULT 0;

-- The handlers of each app, as its last start had them. They get runs while no process of it lives.
CREATE TABLE ledger_apps (
    name TEXT PRIMARY KEY,
    subscriptions TEXT NOT NULL      -- JSON of runs.model.Policy
) WITHOUT ROWID;
-- Earlier formats knew no apps. The next start that has one of these handlers takes it over.
INSERT INTO ledger_apps (name, subscriptions)
SELECT '(unnamed) ' || CAST(owner AS TEXT), subscriptions FROM ledger_dispatchers;

-- The lock that shows the dispatcher to be alive. It changes with a reconnection, while `owner`
-- stays. NULL: its process has ended.
ALTER TABLE ledger_dispatchers ADD COLUMN lock_number BIGINT;
ALTER TABLE ledger_dispatchers DROP COLUMN announced;


-- Sends
-- -----

-- One row for each send or reply. ledger/sends/model.py describes the states.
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
    request TEXT,                    -- JSON. NULL once it is pruned or erased
    batch BIGINT,
    place BIGINT,                    -- in its batch, from 1
    enqueued_key TEXT,               -- its hashes in ledger_enqueued, if it came from there.
    enqueued_content TEXT            -- By them the function `enqueue` knows a reused key
);

-- An earlier format's send is unsure if it has no answer, and a try that was not refused.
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


-- Batches, whose items are sends
-- ------------------------------

CREATE TABLE ledger_batches (
    number INTEGER_KEY,
    key TEXT NOT NULL UNIQUE,        -- digest of the name
    name TEXT NOT NULL,
    source TEXT NOT NULL,
    topic TEXT,
    size BIGINT NOT NULL,
    content TEXT NOT NULL,           -- digest of the items
    created_at DOUBLE PRECISION NOT NULL,
    done_at DOUBLE PRECISION         -- when every item was first settled
);
CREATE INDEX ledger_batches_open ON ledger_batches (source) WHERE done_at IS NULL;
CREATE INDEX ledger_sends_by_batch ON ledger_sends (batch, place) WHERE batch IS NOT NULL;

-- How each item stands: in its task's state once it is sent, and else in its send's.
CREATE VIEW ledger_batch_items AS
SELECT s.batch, s.place, s.key, s.ref, t.number AS task, t.task_id,
    CASE
        WHEN s.state <> 'sent' THEN s.state
        WHEN t.stage = 0 AND t.overdue_at IS NOT NULL THEN 'overdue'
        ELSE coalesce(t.state, 'unknown')
    END AS state,
    CASE WHEN s.state = 'sent' THEN t.error ELSE s.error END AS error,
    -- The time from which it is settled. An ending may still wait for its artifacts. NULL: it is open.
    CASE
        WHEN s.state IN ('refused', 'discarded') OR (s.state = 'unsure' AND s.reported = 1) THEN 0
        WHEN s.state <> 'sent' OR (t.stage = 0 AND t.overdue_at IS NULL) THEN NULL
        ELSE coalesce(t.held_until, 0)
    END AS settled_at
FROM ledger_sends s LEFT JOIN ledger_tasks t ON t.key = s.task_key
WHERE s.batch IS NOT NULL;


-- Sends that callers have stored in their own transactions
-- --------------------------------------------------------

-- They are on their way into ledger_sends. Only PostgreSQL's function `enqueue` writes here.
CREATE TABLE ledger_enqueued (
    number INTEGER_KEY,
    source TEXT NOT NULL,
    name TEXT NOT NULL,              -- the caller's key
    ref TEXT,
    topic TEXT,
    enqueued_key TEXT NOT NULL,      -- PostgreSQL's own hash of the source and the caller's key
    enqueued_content TEXT NOT NULL,  -- and of what is sent
    enqueued_at DOUBLE PRECISION NOT NULL,
    traceparent TEXT,
    request TEXT NOT NULL            -- JSON: the body of /api/send
);
CREATE INDEX ledger_enqueued_by_key ON ledger_enqueued (enqueued_key);
CREATE INDEX ledger_sends_by_enqueued_key ON ledger_sends (enqueued_key)
WHERE enqueued_key IS NOT NULL;


-- Restores
-- --------

-- One row, by which a restored copy is told from the ledger that it was copied from.
CREATE TABLE ledger_mark (
    name TEXT NOT NULL,
    writes BIGINT NOT NULL DEFAULT 0,   -- SQLite only. See db/sqlite_files.py
    restored_at DOUBLE PRECISION        -- when it was last found to be a copy
);
