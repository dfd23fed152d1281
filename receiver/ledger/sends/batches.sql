-- name: add_batch
-- A batch, unless its name is taken.
INSERT INTO ledger_batches (key, name, source, topic, size, content, created_at)
VALUES (:key, :name, :source, :topic, :size, :content, :now)
ON CONFLICT (key) DO NOTHING
RETURNING number;

-- name: batch_by_key
-- One batch.
SELECT number, key, name, source, topic, size, content, created_at, done_at
FROM ledger_batches WHERE key = :key;

-- name: newest_batches
-- A page of batches.
SELECT number, key, name, source, topic, size, content, created_at, done_at
FROM ledger_batches WHERE number < :before ORDER BY number DESC LIMIT :limit;

-- name: open_batches
-- The batches of a source that are not done.
SELECT number, key FROM ledger_batches WHERE source = :source AND done_at IS NULL;

-- name: first_open_items
-- For each batch, the first item at or after some place that is not settled.
SELECT n.batch, (
    SELECT i.place FROM ledger_batch_items i
    WHERE i.batch = n.batch AND i.place >= n.place AND (i.settled_at IS NULL OR i.settled_at > :now)
    ORDER BY i.place LIMIT 1
) AS place
FROM rows(:batches, batch BIGINT, place BIGINT) n;

-- name: count_items
-- A batch's items by state, and how many of them are settled.
SELECT state, count(*) AS items, count(CASE WHEN settled_at <= :now THEN 1 END) AS settled
FROM ledger_batch_items WHERE batch = :batch GROUP BY state ORDER BY state;

-- name: batch_items
-- A page of a batch's items: all, or those that are settled and not completed.
SELECT place, key, ref, task, task_id, state, error FROM ledger_batch_items
WHERE batch = :batch AND place > :after
  AND (:only_failed = 0 OR (settled_at IS NOT NULL AND state <> 'completed'))
ORDER BY place LIMIT :limit;

-- name: finish_batch
-- A batch is done, once.
UPDATE ledger_batches SET done_at = :now WHERE number = :batch AND done_at IS NULL;

-- name: prune_batches
-- Forget old batches whose sends are forgotten. It reads the whole table.
DELETE FROM ledger_batches WHERE number IN (
    SELECT b.number FROM ledger_batches b
    WHERE b.done_at < :before AND NOT EXISTS (SELECT 1 FROM ledger_sends s WHERE s.batch = b.number)
    LIMIT :limit
);
