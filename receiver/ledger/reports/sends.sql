-- name: report_send_counts
-- Every send that is not sent, counted from the index alone.
SELECT state, count(*) FROM ledger_sends INDEXED BY ledger_sends_by_state
WHERE state <> 'sent' GROUP BY state;

-- name: report_oldest_queued
-- Since when the oldest queued send has waited.
SELECT min(queued_at) FROM ledger_sends INDEXED BY ledger_sends_by_state
WHERE state <> 'sent' AND state = 'queued';

-- name: report_send_page
-- The digests of a page of sends, newest first.
SELECT key FROM ledger_sends
WHERE number < :before
    AND (CAST(:state AS TEXT) IS NULL OR state = :state)
    AND (CAST(:source AS TEXT) IS NULL OR source = :source)
    AND (CAST(:pattern AS TEXT) IS NULL OR name MATCHES :pattern OR ref MATCHES :pattern
        OR key IN (SELECT n.key FROM rows(:keys, key TEXT) n))
ORDER BY number DESC LIMIT :limit;

-- name: report_send_page_in_state
-- The same for one state other than sent, from the index that holds just those.
SELECT key FROM ledger_sends INDEXED BY ledger_sends_by_state
WHERE state <> 'sent' AND state = :state AND number < :before
    AND (CAST(:source AS TEXT) IS NULL OR source = :source)
    AND (CAST(:pattern AS TEXT) IS NULL OR name MATCHES :pattern OR ref MATCHES :pattern
        OR key IN (SELECT n.key FROM rows(:keys, key TEXT) n))
ORDER BY number DESC LIMIT :limit;

-- name: report_sends_by_name
-- The digests of the sends of all sources that have this key. It reads the whole table.
SELECT key FROM ledger_sends WHERE name = :name AND source = coalesce(:source, source);

-- name: report_other_answers
-- The digests of the replies to a task's other questions, apart from refused ones.
SELECT s.key FROM ledger_tasks t CROSS JOIN ledger_sends s CROSS JOIN ledger_updates u
WHERE t.number = :task AND s.reply_to = t.key AND s.state <> 'refused'
    AND u.task = t.number AND u.seq = s.question AND u.id <> :question;

-- name: report_sends
-- The sends with these digests, newest first.
SELECT s.number, coalesce(s.name, s.key) AS key, s.key AS digest, s.source, s.state, s.ref, s.topic,
    nullif(s.account, '') AS account, t.task_id, t.number AS task_number,
    s.reply_to IS NOT NULL AS is_reply, s.unsure_at IS NOT NULL AS was_unsure,
    s.request IS NOT NULL AS has_content, s.tries, s.error, s.queued_at, s.changed_at, s.due_at
FROM rows(:keys, key TEXT) n CROSS JOIN ledger_sends s
LEFT JOIN ledger_tasks t ON t.key = coalesce(s.task_key, s.reply_to)
WHERE s.key = n.key ORDER BY s.number DESC;

-- name: report_send_requests
-- The start of each of these sends' requests.
SELECT s.key, substr(s.request, 1, :length) AS request
FROM rows(:keys, key TEXT) n CROSS JOIN ledger_sends s
WHERE s.key = n.key AND s.request IS NOT NULL;
