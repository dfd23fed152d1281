-- The first schema, for both databases. A row's `task` is the `number` of its task, so what
-- belongs to one task lies together and a commit touches few pages however large the ledger is.
-- Times are seconds since the epoch. Text that a sender or a handler chose is escaped (text.py).
-- Names begin with ledger_, because users keep tables of their own in the same database.

CREATE TABLE ledger_tasks (
    number INTEGER_KEY,
    key TEXT NOT NULL UNIQUE,        -- digest of source and task id
    source TEXT NOT NULL,
    task_id TEXT,                    -- NULL: the row stands for one message that has no task
    context_id TEXT,
    ref TEXT,
    state TEXT,                      -- NULL until a status arrives
    memory TEXT NOT NULL,            -- identity.Memory
    stage BIGINT NOT NULL,           -- 0 unfinished, 1 ended, 2 ended and its payloads pruned
    created_at DOUBLE PRECISION NOT NULL,
    heard_at DOUBLE PRECISION NOT NULL,
    pruned_at DOUBLE PRECISION,
    reconcile_at DOUBLE PRECISION,   -- when to ask the agent next. NULL: never
    reconciles BIGINT NOT NULL DEFAULT 0,  -- how often it was asked since the last new update
    gone_at DOUBLE PRECISION         -- when the agent said that it does not know the task
);
CREATE INDEX ledger_tasks_by_age ON ledger_tasks (stage, heard_at);
CREATE INDEX ledger_tasks_to_reconcile ON ledger_tasks (source, reconcile_at) WHERE reconcile_at IS NOT NULL;

-- What recognises duplicates. It holds digests alone, and outlives the payloads.
CREATE TABLE ledger_facts (
    task BIGINT NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (task, key)
) WITHOUT ROWID;

CREATE TABLE ledger_updates (
    task BIGINT NOT NULL,
    seq BIGINT NOT NULL,             -- arrival order within the task, from 1
    id TEXT NOT NULL,
    kind TEXT NOT NULL,
    state TEXT,
    stale BIGINT NOT NULL,
    ambiguous BIGINT NOT NULL,
    replaces BIGINT NOT NULL,        -- 1: an artifact from a snapshot, which stands for all before
    duplicates BIGINT NOT NULL DEFAULT 0,
    received_at DOUBLE PRECISION NOT NULL,
    payload TEXT NOT NULL,           -- the update as an A2A 1.0 StreamResponse
    PRIMARY KEY (task, seq)
);

-- What snapshots say besides updates: the task's metadata at position 0, its history from 1.
CREATE TABLE ledger_details (
    task BIGINT NOT NULL,
    position BIGINT NOT NULL,
    payload TEXT NOT NULL,
    PRIMARY KEY (task, position)
);

CREATE TABLE ledger_runs (
    task BIGINT NOT NULL,
    seq BIGINT NOT NULL,
    handler TEXT NOT NULL,
    state TEXT NOT NULL,
    attempt BIGINT NOT NULL DEFAULT 0,  -- attempts started
    used BIGINT NOT NULL DEFAULT 0,     -- attempts that count against max_attempts
    extra BIGINT NOT NULL DEFAULT 0,    -- 1: a redelivery caused this attempt, so it is free
    ready BIGINT NOT NULL DEFAULT 0,    -- 1: first in line among its handler's runs on its task
    deferred BIGINT NOT NULL DEFAULT 0, -- 1: pending, but waits until due_at for reconciliation
    due_at DOUBLE PRECISION NOT NULL,   -- 0: interrupted by a crash
    changed_at DOUBLE PRECISION NOT NULL,
    -- Set while it is running, so that whoever finds it after a crash can decide its outcome.
    owner BIGINT,
    max_attempts BIGINT,
    at_most_once BIGINT,
    PRIMARY KEY (task, seq, handler)
) WITHOUT ROWID;
CREATE INDEX ledger_runs_by_state ON ledger_runs (state, task, handler, seq) WHERE state <> 'succeeded';
CREATE INDEX ledger_runs_ready ON ledger_runs (handler, due_at) WHERE ready = 1;

-- The last failed attempts of each run.
CREATE TABLE ledger_failures (
    task BIGINT NOT NULL,
    seq BIGINT NOT NULL,
    handler TEXT NOT NULL,
    attempt BIGINT NOT NULL,
    failed_at DOUBLE PRECISION NOT NULL,
    error TEXT NOT NULL,
    traceback TEXT NOT NULL,
    PRIMARY KEY (task, seq, handler, attempt)
);

-- The handlers of each dispatcher, so that a process that lacks one still records its runs.
CREATE TABLE ledger_dispatchers (
    owner BIGINT PRIMARY KEY,
    subscriptions TEXT NOT NULL
) WITHOUT ROWID;

CREATE TABLE ledger_sender_keys (
    key TEXT PRIMARY KEY,            -- digest of source and sender key
    content TEXT NOT NULL,           -- digest of the decoded body
    task BIGINT NOT NULL,
    seq BIGINT NOT NULL,
    update_id TEXT NOT NULL
) WITHOUT ROWID;
CREATE INDEX ledger_sender_keys_by_task ON ledger_sender_keys (task);

-- One-task tokens.
CREATE TABLE ledger_tokens (
    hash TEXT PRIMARY KEY,
    source TEXT NOT NULL,
    ref TEXT,
    send TEXT,                       -- the key of the send that it was made for
    task BIGINT,                     -- NULL until it is bound
    created_at DOUBLE PRECISION NOT NULL
) WITHOUT ROWID;
CREATE INDEX ledger_tokens_by_task ON ledger_tokens (task, created_at);
CREATE INDEX ledger_tokens_by_send ON ledger_tokens (send) WHERE send IS NOT NULL;

CREATE TABLE ledger_refused (
    number INTEGER_KEY,
    source TEXT NOT NULL,
    received_at DOUBLE PRECISION NOT NULL,
    reason TEXT NOT NULL,
    sender_key TEXT,
    ref TEXT,                        -- of the one-task token that it came with
    size BIGINT NOT NULL,
    body BYTES NOT NULL
);

-- Totals at minute 0 (tasks, updates, runs), and traffic by minute since the epoch (accepted,
-- duplicate, refused). Sum over `shard`, which keeps replicas off each other's rows.
CREATE TABLE ledger_counts (
    minute BIGINT NOT NULL,
    name TEXT NOT NULL,
    shard BIGINT NOT NULL,
    value BIGINT NOT NULL,
    PRIMARY KEY (minute, name, shard)
) WITHOUT ROWID;
