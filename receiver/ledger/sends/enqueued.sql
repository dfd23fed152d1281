-- name: database_identity [postgresql]
-- What tells this database from all others. agents/enqueued.py asks a caller's connection the same.
SELECT concat(current_database(), ' ', date_part('epoch', pg_postmaster_start_time()));

-- name: next_enqueued [postgresql]
-- A source's oldest rows, and those that a source unknown here has left waiting, up to some bytes.
SELECT number, source, name, ref, topic, enqueued_key, enqueued_content, enqueued_at, traceparent,
    request, EXISTS (SELECT 1 FROM ledger_agents a WHERE a.source = e.source) AS is_known_to_ledger
FROM (
    SELECT *, sum(octet_length(request)) OVER (ORDER BY number) - octet_length(request) AS before
    FROM (
        SELECT * FROM ledger_enqueued
        WHERE (source = :source AND name = coalesce(:name, name)) OR (
            source NOT IN (SELECT k.source FROM rows(:known, source TEXT) k)
            AND enqueued_at < date_part('epoch', now()) - :patience
        )
        ORDER BY number LIMIT :limit
    ) oldest
) e
WHERE before < :size ORDER BY number;

-- name: take_enqueued [postgresql]
-- Returns those that no other process has taken.
DELETE FROM ledger_enqueued
WHERE number = ANY (ARRAY(SELECT n.number FROM rows(:numbers, number BIGINT) n))
RETURNING number;

-- name: mark_enqueued [postgresql]
-- Give sends the hashes of their documents. The array keeps the plan on the index of the keys.
UPDATE ledger_sends
SET enqueued_key = e.enqueued_key, enqueued_content = e.enqueued_content
FROM rows(:sends, send TEXT, enqueued_key TEXT, enqueued_content TEXT) e
WHERE key = e.send AND key = ANY (ARRAY(SELECT k.key FROM rows(:keys, key TEXT) k));

-- name: doubt_enqueued [postgresql]
-- Queued: unsure, since its row was in a backup that has been restored. See `doubt_restored_sends`.
UPDATE ledger_sends
SET state = 'unsure', unsure_at = coalesce(unsure_at, :now), error = :error,
    tried_at = coalesce(tried_at, :enqueued_at), follow = coalesce(follow, 'push'), restored = 1
WHERE key = :key AND state = 'queued';

-- name: refuse_enqueued [postgresql]
-- Queued: refused, for what was found wrong with its document.
UPDATE ledger_sends SET state = 'refused', error = :error, request = nullif(request, '')
WHERE key = :key AND state = 'queued' AND tries = 0;
