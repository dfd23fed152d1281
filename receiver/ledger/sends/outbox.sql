-- Reading

-- name: read_sends
-- The sends with these keys.
SELECT key, name, source, content, ref, topic, deadline_at, traceparent, account, context_id,
    reply_to, question, state, owner, tries, refusals, resends, follow, due_at, tried_at, unsure_at,
    repeat_as, repeat_until, reported, error, task_key, answer
FROM rows(:keys, wanted TEXT) w CROSS JOIN ledger_sends s WHERE s.key = w.wanted;

-- name: send_requests
-- What some sends ask of the agent.
SELECT key, request FROM rows(:keys, wanted TEXT) w CROSS JOIN ledger_sends s
WHERE s.key = w.wanted AND request IS NOT NULL;

-- name: send_of_task
-- The send that started a task.
SELECT key FROM ledger_sends WHERE task_key = :task_key AND reply_to IS NULL LIMIT 1;

-- name: stream_holder
-- The process that still reads the stream with which a send to this task was answered.
SELECT owner FROM ledger_sends WHERE task_key = :task_key AND owner IS NOT NULL;

-- name: replies_to_question
-- The replies to one question.
SELECT key FROM ledger_sends WHERE reply_to = :task_key AND question = :question;

-- name: question_seq
-- Where a status update stands among its task's updates.
SELECT u.seq FROM ledger_tasks t JOIN ledger_updates u ON u.task = t.number
WHERE t.key = :task_key AND u.id = :id AND u.kind = 'status';

-- name: task_of_send
-- The task that arrived with the token of the earliest try that was heard from.
SELECT t.task_id, t.context_id
FROM ledger_tokens k JOIN ledger_tasks t ON t.number = k.task
WHERE k.send = :key AND t.task_id IS NOT NULL
ORDER BY k.created_at LIMIT 1;

-- name: queued_accounts
-- An account, and those after it that have queued sends. Each costs one look into the index.
WITH RECURSIVE w (account) AS (
    SELECT CAST(:account AS TEXT)
    UNION ALL
    SELECT (
        SELECT min(s.account) FROM ledger_sends s INDEXED BY ledger_sends_queued
        WHERE s.state = 'queued' AND s.owner IS NULL AND s.source = :source AND s.account > w.account
    ) FROM w WHERE w.account IS NOT NULL
)
SELECT account FROM w WHERE account IS NOT NULL LIMIT :limit;

-- name: next_queued_sends
-- One account's queued sends that no caller waits for, in the order in which they are due.
SELECT key FROM ledger_sends INDEXED BY ledger_sends_queued
WHERE state = 'queued' AND owner IS NULL AND source = :source AND account = :account
ORDER BY due_at, number LIMIT :limit;

-- name: next_unsure_sends
-- The unsure sends that no caller is looking for, in the order in which their searches are due.
SELECT key FROM ledger_sends INDEXED BY ledger_sends_unsure
WHERE state = 'unsure' AND owner IS NULL AND source = :source ORDER BY due_at LIMIT :limit;

-- name: next_expiring_sends
-- The queued sends that will be refused first.
SELECT key, expires_at FROM ledger_sends INDEXED BY ledger_sends_expiring
WHERE state = 'queued' AND owner IS NULL AND expires_at IS NOT NULL AND source = :source
ORDER BY expires_at LIMIT :limit;

-- name: send_owners
-- The processes that work on a source's sends.
SELECT DISTINCT owner FROM ledger_sends INDEXED BY ledger_sends_owned
WHERE owner IS NOT NULL AND source = :source;

-- name: source_load
-- What counts against a source's limits, and how many callers wait for their turn.
SELECT
    (SELECT count(*) FROM ledger_tasks INDEXED BY ledger_tasks_to_reconcile
     WHERE :counts_tasks = 1 AND source = :source AND reconcile_at IS NOT NULL AND stage = 0
       AND overdue_at IS NULL AND coalesce(state, '') NOT IN ('input-required', 'auth-required'))
    + (SELECT count(*) FROM ledger_sends INDEXED BY ledger_sends_owned
       WHERE owner IS NOT NULL AND source = :source AND state = 'sending') AS tasks,
    (SELECT count(*) FROM ledger_sends INDEXED BY ledger_sends_owned
     WHERE owner IS NOT NULL AND source = :source AND state = 'queued' AND reply_to IS NULL) AS callers,
    coalesce((SELECT next_send_at FROM ledger_agents WHERE source = :source), 0) AS next_send_at;

-- Every change of a send's state

-- name: queue_sends
-- New, or refused: queued. Returns those that were stored.
INSERT INTO ledger_sends (key, name, source, content, ref, topic, deadline_at, traceparent, account,
    context_id, reply_to, question, request, batch, place, state, owner, due_at, expires_at,
    queued_at, changed_at)
SELECT n.key, n.name, n.source, n.content, n.ref, n.topic, n.deadline_at, n.traceparent, n.account,
    n.context_id, n.reply_to, n.question, n.request, n.batch, n.place, 'queued',
    CAST(:owner AS BIGINT), :now, n.deadline_at, :now, :now
FROM rows(:sends, key TEXT, name TEXT, source TEXT, content TEXT, ref TEXT, topic TEXT,
    deadline_at DOUBLE PRECISION, traceparent TEXT, account TEXT, context_id TEXT, reply_to TEXT,
    question BIGINT, request TEXT, batch BIGINT, place BIGINT) n
WHERE true
ON CONFLICT (key) DO UPDATE
SET name = excluded.name, source = excluded.source, content = excluded.content, ref = excluded.ref,
    topic = excluded.topic, deadline_at = excluded.deadline_at, traceparent = excluded.traceparent,
    account = excluded.account, context_id = excluded.context_id, reply_to = excluded.reply_to,
    question = excluded.question, request = excluded.request, state = 'queued',
    owner = excluded.owner, due_at = :now, expires_at = excluded.expires_at, reported = 0,
    enqueued_key = NULL, enqueued_content = NULL,
    queued_at = :now, changed_at = :now
WHERE ledger_sends.state = 'refused'
RETURNING key, error IS NOT NULL AS was_refused;

-- name: detach_refused_tokens
-- What comes with the token of a refused try says nothing of the content that has replaced it.
UPDATE ledger_tokens SET send = NULL WHERE send IN (SELECT k.key FROM rows(:keys, key TEXT) k);

-- name: join_send
-- A call repeats an open send. It also gives a key of an earlier format its name and content.
UPDATE ledger_sends
SET owner = coalesce(owner, :owner), name = :name, source = :source,
    ref = :ref, topic = :topic, context_id = :context_id, request = coalesce(request, :request)
WHERE key = :key AND state IN ('queued', 'unsure');

-- name: begin_tries
-- Queued or unsure: sending. The first try decides whether the agent will recognise a repeat.
UPDATE ledger_sends
SET state = 'sending', owner = n.sender, tries = tries + 1, try_id = n.id, follow = n.updates,
    repeat_as = CASE WHEN unsure_at IS NULL THEN n.caller ELSE repeat_as END,
    repeat_until = CASE WHEN unsure_at IS NULL THEN n.kept_until ELSE repeat_until END,
    tried_at = coalesce(tried_at, :now), changed_at = :now
FROM rows(:tries, send TEXT, seen_state TEXT, seen_tries BIGINT, seen_content TEXT, sender BIGINT,
    id TEXT, updates TEXT, is_only_reply BIGINT, caller TEXT, kept_until DOUBLE PRECISION) n
WHERE key = n.send AND state = n.seen_state AND tries = n.seen_tries AND content = n.seen_content
  AND NOT EXISTS (
    SELECT 1 FROM ledger_sends other
    WHERE n.is_only_reply = 1 AND other.reply_to = ledger_sends.reply_to
      AND other.question = ledger_sends.question AND other.key <> n.send
      AND other.state IN ('sending', 'unsure', 'sent')
)
RETURNING try_id;

-- name: take_send_turn
-- When a source's rate allows the next send.
INSERT INTO ledger_agents (source, next_send_at) VALUES (:source, :next_send_at)
ON CONFLICT (source) DO UPDATE SET next_send_at = excluded.next_send_at;

-- name: reclaim_try
-- Sending, or made unsure while its process had no connection: sending.
UPDATE ledger_sends SET state = 'sending', owner = :owner, unsure_at = :unsure_at, error = NULL
WHERE key = :key AND try_id = :try_id
  AND (state = 'sending' OR (state = 'unsure' AND reported = :reported));

-- name: change_try
-- The try under way gets its updates in another way than it had planned.
UPDATE ledger_sends SET follow = :follow WHERE key = :key AND try_id = :try_id AND state = 'sending';

-- name: fail_try
-- Sending, about to be, or made unsure as in reclaim_try: queued, refused or unsure.
UPDATE ledger_sends
SET state = :new_state, owner = :owner, tries = :tries + 1, error = :error, due_at = :due_at,
    unsure_at = CASE WHEN :new_state = 'unsure' THEN coalesce(unsure_at, :now) ELSE :unsure_at END,
    refusals = :refusals,
    expires_at = CASE WHEN expires_at < :expires_at THEN expires_at ELSE :expires_at END,
    tried_at = coalesce(tried_at, :now), changed_at = :now
WHERE key = :key AND (
    (try_id = :try_id AND (state = 'sending' OR (state = 'unsure' AND reported = :reported)))
    OR (state = :state AND tries = :tries AND content = :content)
);

-- name: mark_sent
-- Any state: sent. The first task stays. The owner stays while it reads the answer's stream.
UPDATE ledger_sends
SET state = 'sent', task_key = n.task, answer = n.answer, error = NULL, changed_at = :now,
    owner = CASE WHEN state = 'sending' AND follow = 'send' THEN owner END
FROM rows(:sends, send TEXT, task TEXT, answer TEXT) n
WHERE key = n.send AND (state <> 'sent' OR task_key = n.task)
RETURNING key, task_key, follow, restored;

-- name: expire_send
-- Queued for too long: refused, or else unsure again.
UPDATE ledger_sends
SET state = CASE WHEN unsure_at IS NULL THEN 'refused' ELSE 'unsure' END, owner = NULL,
    error = :error || coalesce('. Its last try: ' || error, ''), changed_at = :now
WHERE key = :key AND state = 'queued' AND expires_at <= :now;

-- name: leave_send
-- A process no longer waits for a send, or no longer reads its stream.
UPDATE ledger_sends SET owner = NULL WHERE key = :key AND owner = :owner AND state <> 'sending';

-- name: recover_sends
-- Sending: unsure, since its process has died. That process's other sends lose their owner.
UPDATE ledger_sends
SET state = CASE WHEN state = 'sending' THEN 'unsure' ELSE state END,
    unsure_at = CASE WHEN state = 'sending' THEN coalesce(unsure_at, :now) ELSE unsure_at END,
    error = CASE WHEN state = 'sending' THEN :error ELSE error END,
    owner = NULL, due_at = :now, changed_at = :now
WHERE owner IS NOT NULL AND source = :source AND owner = :owner
RETURNING key;

-- name: doubt_restored_sends
-- Open in a backup: unsure, since it may have been sent after the backup was made.
UPDATE ledger_sends
SET state = 'unsure', owner = NULL, unsure_at = coalesce(unsure_at, :now), error = :error,
    tried_at = coalesce(tried_at, queued_at), follow = coalesce(follow, 'push'), due_at = :now,
    restored = 1, changed_at = :now
WHERE state <> 'sent' AND state IN ('queued', 'sending', 'unsure');

-- name: plan_search
-- When an unsure send is looked for next.
UPDATE ledger_sends SET due_at = :due_at WHERE key = :key AND state = 'unsure';

-- name: report_send
-- Its failure is told once.
UPDATE ledger_sends SET reported = 1
WHERE key = :key AND state IN ('refused', 'unsure') AND reported = 0;

-- name: resend
-- Refused, unsure or discarded: queued, at a person's word. Its deadline counts from now.
UPDATE ledger_sends
SET state = 'queued', owner = NULL, reported = 0, due_at = :now, queued_at = :now, changed_at = :now,
    resends = resends + CASE WHEN unsure_at IS NULL THEN 0 ELSE 1 END,
    deadline_at = deadline_at + (:now - queued_at), expires_at = deadline_at + (:now - queued_at)
WHERE key = :key AND state = :state AND tries = :tries AND request IS NOT NULL;

-- name: discard_send
-- Queued, refused or unsure: discarded.
UPDATE ledger_sends
SET state = 'discarded', owner = NULL, error = coalesce(:error, error), changed_at = :now
WHERE key = :key AND state = :state AND tries = :tries;

-- Other changes

-- name: move_sends_to_task
-- The sends of a task that another continues now name that one.
UPDATE ledger_sends SET task_key = :new_key WHERE task_key = :task_key;

-- name: mark_task_restored
-- The original of a restored ledger may have handled the task of a send that was open.
UPDATE ledger_tasks SET restored = 1 WHERE key = :task_key;

-- name: erase_sends
-- Remove the content and the labels of the sends with a reference, or of some tasks. Open ones end.
-- It reads the whole table.
UPDATE ledger_sends
SET request = NULL, name = NULL, ref = NULL, traceparent = NULL, error = NULL,
    owner = CASE WHEN state = 'sent' THEN owner END,
    state = CASE WHEN state IN ('sending', 'sent') THEN state ELSE 'discarded' END
WHERE (ref = :ref AND source = coalesce(:source, source))
   OR task_key IN (SELECT k.key FROM rows(:keys, key TEXT) k)
   OR reply_to IN (SELECT k.key FROM rows(:keys, key TEXT) k)
RETURNING key, state, answer;

-- name: replace_answer
-- Store an answer without its message.
UPDATE ledger_sends SET answer = :answer WHERE key = :key;

-- name: follow_clock_back_for_sends
-- The clock was set back, and the sends that were waiting need not wait for it.
UPDATE ledger_sends SET due_at = :now, changed_at = :now
WHERE state <> 'sent' AND state IN ('queued', 'unsure') AND source = :source AND changed_at > :future;

-- name: prune_requests
-- The content of old sends that need nobody any more.
UPDATE ledger_sends SET request = NULL WHERE key IN (
    SELECT key FROM ledger_sends INDEXED BY ledger_sends_to_prune
    WHERE state IN ('sent', 'discarded') AND request IS NOT NULL AND changed_at < :before LIMIT :limit
);

-- name: prune_sends
-- Forget old keys that need nobody. A key stays for as long as its task does.
DELETE FROM ledger_sends WHERE key IN (
    SELECT s.key FROM ledger_sends s INDEXED BY ledger_sends_by_age
    WHERE s.state IN ('sent', 'discarded') AND s.changed_at < :before
      AND NOT EXISTS (SELECT 1 FROM ledger_tasks t WHERE t.key = s.task_key)
    LIMIT :limit
);
