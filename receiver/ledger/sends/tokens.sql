-- name: add_tokens
-- One-task tokens that have no task yet.
INSERT INTO ledger_tokens (hash, source, send, ref, topic, deadline_at, traceparent, account, created_at)
SELECT n.hash, n.source, n.send, n.ref, n.topic, n.deadline_at, n.traceparent, n.account, :now
FROM rows(:tokens, hash TEXT, source TEXT, send TEXT, ref TEXT, topic TEXT,
    deadline_at DOUBLE PRECISION, traceparent TEXT, account TEXT) n;

-- name: token_exists
-- Whether a source has this one-task token.
SELECT 1 FROM ledger_tokens WHERE hash = :hash AND source = :source;
