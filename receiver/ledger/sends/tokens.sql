-- name: add_token
-- A one-task token that has no task yet.
INSERT INTO ledger_tokens (hash, source, send, ref, topic, deadline_at, traceparent, account, created_at)
VALUES (:hash, :source, :send, :ref, :topic, :deadline_at, :traceparent, :account, :now);

-- name: token_exists
-- Whether a source has this one-task token.
SELECT 1 FROM ledger_tokens WHERE hash = :hash AND source = :source;
