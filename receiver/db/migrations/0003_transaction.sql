-- Sends that callers have stored in their own transactions, on their way into ledger_sends.
-- Only the function in the next file writes here, so on SQLite the table stays empty.
CREATE TABLE ledger_enqueued (
    number INTEGER_KEY,
    source TEXT NOT NULL,
    name TEXT NOT NULL,              -- the caller's key
    enqueued_key TEXT NOT NULL,      -- PostgreSQL's own hash of the source and the caller's key
    enqueued_content TEXT NOT NULL,  -- and of what is sent
    enqueued_at DOUBLE PRECISION NOT NULL,
    traceparent TEXT,
    request TEXT NOT NULL            -- JSON: the body of /api/send
);
CREATE INDEX ledger_enqueued_by_key ON ledger_enqueued (enqueued_key);

-- A send that came that way keeps its hashes, by which the function knows a reused key.
ALTER TABLE ledger_sends ADD COLUMN enqueued_key TEXT;
ALTER TABLE ledger_sends ADD COLUMN enqueued_content TEXT;
CREATE INDEX ledger_sends_by_enqueued_key ON ledger_sends (enqueued_key)
WHERE enqueued_key IS NOT NULL;
