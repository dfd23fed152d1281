-- name: guard_key
-- A key, unless it has expired.
SELECT key, content, credentials, message, attempt, owner, taken_at, state, task_id, answer
FROM guard_keys WHERE key = :key AND expires_at > :now;

-- name: guard_other_key
-- Another key that leads to this task.
SELECT key FROM guard_keys WHERE task_id = :task_id AND key <> :key LIMIT 1;

-- name: guard_take
-- Take a key that is new or has expired, or replace a try that failed or whose owner is dead. An
-- owner that has come back has recorded an outcome or its new number, and keeps the key.
INSERT INTO guard_keys (
    key, content, credentials, message, attempt, owner, taken_at, expires_at, state
)
VALUES (
    :key, :content, :credentials, :message, :attempt, :owner, :taken_at, :expires_at, 'calling'
)
ON CONFLICT (key) DO UPDATE SET
    content = :content, credentials = :credentials, message = :message, attempt = :attempt,
    owner = :owner, taken_at = :taken_at, expires_at = :expires_at, state = 'calling',
    task_id = NULL, answer = NULL
WHERE guard_keys.expires_at <= :taken_at OR (
    guard_keys.attempt = :old_attempt AND guard_keys.owner = :old_owner
    AND guard_keys.state IN ('calling', 'failed')
);

-- name: guard_settle
-- Record how a try ended.
UPDATE guard_keys
SET state = :state, task_id = :task_id, answer = :answer, expires_at = :expires_at
WHERE key = :key AND attempt = :attempt AND state <> 'answered';

-- name: guard_release
-- Forget a try that started nothing.
DELETE FROM guard_keys WHERE key = :key AND attempt = :attempt;

-- name: guard_reclaim
-- Name the new owner of calls that have outlasted their process's connection.
UPDATE guard_keys SET owner = :owner
WHERE (key, attempt) IN (SELECT key, attempt FROM rows(:tries, key TEXT, attempt BIGINT) AS tries)
    AND owner <> :owner;

-- name: guard_prune
-- Delete some of the keys that have expired.
DELETE FROM guard_keys
WHERE key IN (SELECT key FROM guard_keys WHERE expires_at <= :now LIMIT :most)
    AND expires_at <= :now;
