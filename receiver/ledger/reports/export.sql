-- name: export_tasks
-- A page of tasks that still have payloads.
SELECT number, key, source, ref, topic FROM ledger_tasks
WHERE number > :after AND stage <> 2 AND (CAST(:source AS TEXT) IS NULL OR source = :source)
ORDER BY number LIMIT :limit;

-- name: export_updates
-- A page of one task's updates, without the receiver's own notices.
SELECT seq, id, replaces, stale, ambiguous, payload FROM ledger_updates
WHERE task = :task AND seq > :after AND kind IN ('status', 'artifact', 'message')
ORDER BY seq LIMIT :limit;
