-- name: create_send
-- Create a key, unless it exists.
INSERT INTO ledger_sends (key, content, task_key, question, tries, busy_until, changed_at)
VALUES (:key, :content, :task_key, :question, 0, 0, :now)
ON CONFLICT (key) DO NOTHING;

-- name: read_send
-- What is known under a key.
SELECT key, content, tries, refusals, busy_until, answer FROM ledger_sends WHERE key = :key;

-- name: claim_send
-- Begin the next try, unless another caller has begun it or the key is settled.
UPDATE ledger_sends SET tries = tries + 1, busy_until = :until, changed_at = :now
WHERE key = :key AND tries = :tries AND answer IS NULL AND busy_until <= :now
RETURNING tries;

-- name: other_reply_under_way
-- Whether another key's reply to the same question may be on its way to the agent.
SELECT 1 FROM ledger_sends mine
JOIN ledger_sends other ON other.task_key = mine.task_key AND other.question = mine.question
WHERE mine.key = :key AND other.key <> :key AND other.answer IS NULL AND other.busy_until > :now
LIMIT 1;

-- name: keep_send_busy
-- Say when the try after this one may begin.
UPDATE ledger_sends SET busy_until = :until WHERE key = :key AND tries = :tries;

-- name: refuse_send
-- Count a refusal. It also undoes an answer that another caller took from the task's history.
UPDATE ledger_sends SET busy_until = 0, refusals = refusals + 1, answer = NULL
WHERE key = :key AND tries = :tries;

-- name: settle_send
-- Keep the first answer, and return whichever that is.
UPDATE ledger_sends
SET task_key = CASE WHEN answer IS NULL THEN coalesce(task_key, :task_key) ELSE task_key END,
    answer = coalesce(answer, :answer),
    busy_until = CASE WHEN tries = :tries THEN 0 ELSE busy_until END,
    changed_at = :now
WHERE key = :key
RETURNING answer;

-- name: pin_question
-- Tie a reply to a status, unless it is tied to one already, and return that status.
UPDATE ledger_sends SET question = coalesce(question, :question) WHERE key = :key RETURNING question;

-- name: tried_replies
-- The replies to a question that have reached the agent, or may have.
SELECT key, content, tries, refusals, busy_until, answer FROM ledger_sends
WHERE task_key = :task_key AND question = :question AND tries > 0;

-- name: task_of_send
-- The task that arrived with the token of the earliest try that was heard from.
SELECT t.task_id, t.context_id
FROM ledger_tokens k JOIN ledger_tasks t ON t.number = k.task
WHERE k.send = :key AND t.task_id IS NOT NULL
ORDER BY k.created_at
LIMIT 1;

-- name: send_of_task
-- The send whose token a task is bound to.
SELECT s.key, s.content, s.tries, s.refusals, s.busy_until, s.answer
FROM ledger_tasks t JOIN ledger_tokens k ON k.task = t.number JOIN ledger_sends s ON s.key = k.send
WHERE t.key = :task_key
LIMIT 1;

-- name: prune_sends
-- Forget old keys. A key stays for as long as its task does.
DELETE FROM ledger_sends WHERE key IN (
    SELECT s.key FROM ledger_sends s
    WHERE s.changed_at < :before
      AND NOT EXISTS (SELECT 1 FROM ledger_tasks t WHERE t.key = s.task_key)
      AND NOT EXISTS (SELECT 1 FROM ledger_tokens k WHERE k.send = s.key AND k.task IS NOT NULL)
    LIMIT :limit
);

-- name: question_seq
-- Where a status update stands among its task's updates.
SELECT u.seq FROM ledger_tasks t JOIN ledger_updates u ON u.task = t.number
WHERE t.key = :task_key AND u.id = :id AND u.kind = 'status';
