-- name: known_tasks
-- The tasks that a batch of deliveries is about: a `TaskRow`, two times, and the labels.
SELECT t.key, t.source, t.task_id, t.number, t.context_id, t.state, t.memory, t.stage, t.size,
    t.reconcile_at, t.reconciles, t.held_until, t.updated_at,
    t.created_at, t.pruned_at, t.ref, t.topic, t.deadline_at, t.traceparent, t.account
FROM rows(:keys, key TEXT) k CROSS JOIN ledger_tasks t WHERE t.key = k.key;

-- name: some_facts
-- The facts that a batch will probably need.
SELECT f.task, f.key, f.value
FROM rows(:keys, task BIGINT, key TEXT) k CROSS JOIN ledger_facts f
WHERE f.task = k.task AND f.key = k.key;

-- name: all_facts
-- Every fact of one task.
SELECT key, value FROM ledger_facts WHERE task = :task;

-- name: known_sender_keys
-- What these sender keys have named before.
SELECT s.key, s.content, s.update_id, s.seq
FROM rows(:keys, key TEXT) k CROSS JOIN ledger_sender_keys s WHERE s.key = k.key;

-- name: known_tokens
-- One-task tokens, with the key of the task that each is bound to.
SELECT o.hash, o.source, o.send, o.task,
    (SELECT t.key FROM ledger_tasks t WHERE t.number = o.task) AS task_key,
    o.ref, o.topic, o.deadline_at, o.traceparent, o.account
FROM rows(:hashes, hash TEXT) k CROSS JOIN ledger_tokens o WHERE o.hash = k.hash;

-- name: add_tasks
-- Tasks that are heard of for the first time.
INSERT INTO ledger_tasks (key, source, task_id, context_id, state, memory, stage, size,
    reconcile_at, held_until, ref, topic, deadline_at, traceparent, account, created_at,
    updated_at, heard_at)
SELECT n.key, n.source, n.task_id, n.context_id, n.state, n.memory, n.stage, n.size,
    n.reconcile_at, n.held_until, n.ref, n.topic, n.deadline_at, n.traceparent, n.account, :now,
    :now, :now
FROM rows(:tasks, key TEXT, source TEXT, task_id TEXT, number BIGINT, context_id TEXT, state TEXT,
    memory TEXT, stage BIGINT, size BIGINT, reconcile_at DOUBLE PRECISION, reconciles BIGINT,
    held_until DOUBLE PRECISION, updated_at DOUBLE PRECISION,
    ref TEXT, topic TEXT, deadline_at DOUBLE PRECISION, traceparent TEXT, account TEXT) n
RETURNING key, number;

-- name: change_tasks
-- Tasks that have something new.
UPDATE ledger_tasks
SET context_id = n.context_id, state = n.state, memory = n.memory, stage = n.stage, size = n.size,
    reconcile_at = n.reconcile_at, reconciles = n.reconciles, held_until = n.held_until,
    updated_at = n.updated_at, gone_at = NULL, heard_at = :now
FROM rows(:tasks, key TEXT, source TEXT, task_id TEXT, number BIGINT, context_id TEXT, state TEXT,
    memory TEXT, stage BIGINT, size BIGINT, reconcile_at DOUBLE PRECISION, reconciles BIGINT,
    held_until DOUBLE PRECISION, updated_at DOUBLE PRECISION) n
WHERE ledger_tasks.number = n.number;

-- name: stop_large_tasks
-- Tasks beyond the limit for one task are not followed, and are overdue unless they have ended.
UPDATE ledger_tasks
SET error = :error, reconcile_at = NULL,
    deadline_at = CASE WHEN stage > 0 OR deadline_at < :now THEN deadline_at ELSE :now END
WHERE key IN (SELECT k.key FROM rows(:keys, key TEXT) k);

-- name: label_tasks
-- Tasks that have a new label. This is apart so that other changes spare the labels' indexes.
UPDATE ledger_tasks
SET ref = coalesce(ledger_tasks.ref, n.ref),
    topic = coalesce(ledger_tasks.topic, n.topic),
    deadline_at = coalesce(ledger_tasks.deadline_at, n.deadline_at),
    traceparent = coalesce(ledger_tasks.traceparent, n.traceparent),
    account = coalesce(ledger_tasks.account, n.account)
FROM rows(:tasks, number BIGINT, ref TEXT, topic TEXT, deadline_at DOUBLE PRECISION,
    traceparent TEXT, account TEXT) n
WHERE ledger_tasks.number = n.number;

-- name: touch_tasks
-- Tasks that were only heard of again.
UPDATE ledger_tasks SET heard_at = :now
WHERE number IN (SELECT n.number FROM rows(:tasks, number BIGINT) n);

-- name: put_facts
-- What will recognise the duplicates of this batch.
INSERT INTO ledger_facts (task, key, value)
SELECT n.task, n.key, n.value FROM rows(:new, task BIGINT, key TEXT, value TEXT) n WHERE true
ON CONFLICT (task, key) DO UPDATE SET value = excluded.value;

-- name: add_updates
-- New updates. Should two writers ever decide on one task at once, the key stops the second.
INSERT INTO ledger_updates (task, seq, id, kind, state, stale, ambiguous, replaces, base_seq,
    payload, received_at)
SELECT n.task, n.seq, n.id, n.kind, n.state, n.stale, n.ambiguous, n.replaces, n.base_seq,
    n.payload, :now
FROM rows(:new, task BIGINT, seq BIGINT, id TEXT, kind TEXT, state TEXT, stale BIGINT,
    ambiguous BIGINT, replaces BIGINT, base_seq BIGINT, payload TEXT) n;

-- name: put_details
-- New history, and changed metadata.
INSERT INTO ledger_details (task, position, payload)
SELECT n.task, n.place, n.payload FROM rows(:new, task BIGINT, place BIGINT, payload TEXT) n
WHERE true ON CONFLICT (task, position) DO UPDATE SET payload = excluded.payload;

-- name: add_sender_keys
-- What new sender keys name.
INSERT INTO ledger_sender_keys (task, key, content, update_id, seq)
SELECT n.task, n.key, n.content, n.update_id, n.seq
FROM rows(:new, task BIGINT, key TEXT, content TEXT, update_id TEXT, seq BIGINT) n;

-- name: bind_tokens
-- One-task tokens that have met their task.
UPDATE ledger_tokens SET task = coalesce(ledger_tokens.task, n.task)
FROM rows(:new, task BIGINT, hash TEXT) n WHERE ledger_tokens.hash = n.hash;

-- name: count_duplicates
-- Updates that came again.
UPDATE ledger_updates SET duplicates = duplicates + n.copies
FROM rows(:updates, task BIGINT, seq BIGINT, copies BIGINT) n
WHERE ledger_updates.task = n.task AND ledger_updates.seq = n.seq;

-- name: add_refused
-- Keep a body that nobody will send again.
INSERT INTO ledger_refused (source, received_at, reason, sender_key, ref, size, body)
VALUES (:source, :now, :reason, :sender_key, :ref, :size, :body);

-- name: trim_refused
-- Drop the oldest refused bodies beyond either cap.
DELETE FROM ledger_refused WHERE number <= (
    SELECT w.number FROM (
        SELECT number, row_number() OVER newest AS place, sum(size) OVER newest AS held
        FROM ledger_refused WINDOW newest AS (ORDER BY number DESC)
    ) w WHERE w.place > :max_count OR w.held > CAST(:max_bytes AS BIGINT) LIMIT 1
);
