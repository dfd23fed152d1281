-- name: payload_chain
-- One update's payload, and those of the earlier updates whose text it leaves out.
WITH RECURSIVE chain (seq, base_seq, payload) AS (
    SELECT seq, base_seq, payload FROM ledger_updates WHERE task = :task AND seq = :seq
    UNION ALL
    SELECT u.seq, u.base_seq, u.payload FROM chain c CROSS JOIN ledger_updates u
    WHERE u.task = :task AND u.seq = c.base_seq AND c.base_seq < c.seq
)
SELECT seq, payload FROM chain;
