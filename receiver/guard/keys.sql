-- name: guard_key
-- A key, unless it has expired. A call under way keeps its key for a day longer.
SELECT key, content, credentials, message, attempt, owner, taken_at, state, task_id, answer
FROM guard_keys
WHERE key = :key AND expires_at + CASE WHEN state = 'calling' THEN 86400 ELSE 0 END > :now;

-- name: guard_other_key
-- Another key that leads to this task.
SELECT key FROM guard_keys WHERE task_id = :task_id AND key <> :key LIMIT 1;

-- name: guard_take
-- Take a key that is new or has expired, or whose failed try is the one to be replaced.
INSERT INTO guard_keys (
    key, content, credentials, message, attempt, owner, taken_at, expires_at, state
)
VALUES (:key, :content, :credentials, :message, :attempt, :owner, :now, :expires_at, 'calling')
ON CONFLICT (key) DO UPDATE SET
    content = :content, credentials = :credentials, message = :message, attempt = :attempt,
    owner = :owner, taken_at = :now, expires_at = :expires_at, state = 'calling',
    task_id = NULL, answer = NULL
WHERE (guard_keys.attempt = :replaces AND guard_keys.state = 'failed')
    OR guard_keys.expires_at + CASE WHEN guard_keys.state = 'calling' THEN 86400 ELSE 0 END <= :now;

-- name: guard_settle
-- Record how a try ended.
UPDATE guard_keys
SET state = :state, task_id = :task_id, answer = :answer, expires_at = :expires_at
WHERE key = :key AND attempt = :attempt AND state <> 'answered';

-- name: guard_give_up
-- End the try of an owner that has died.
UPDATE guard_keys SET state = :state WHERE key = :key AND owner = :owner AND state = 'calling';

-- name: guard_release
-- Forget a try that started nothing.
DELETE FROM guard_keys WHERE key = :key AND attempt = :attempt;

-- name: guard_reclaim
-- Name the new owner of calls that have outlasted their process's connection.
UPDATE guard_keys SET owner = :owner
WHERE (key, attempt) IN (SELECT key, attempt FROM rows(:tries, key TEXT, attempt BIGINT) AS tries);

-- name: guard_prune
-- Delete some of the keys that have expired.
DELETE FROM guard_keys WHERE key IN (
    SELECT key FROM guard_keys
    WHERE expires_at <= :now AND (state <> 'calling' OR expires_at + 86400 <= :now)
    LIMIT :most
) AND expires_at <= :now;
