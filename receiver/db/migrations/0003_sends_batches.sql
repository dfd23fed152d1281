-- Batches. Each item is a send.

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

ALTER TABLE ledger_sends ADD COLUMN batch BIGINT;
ALTER TABLE ledger_sends ADD COLUMN place BIGINT;  -- in its batch, from 1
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
