-- name: clear_refused
-- Delete the refused bodies of one source, or of all.
DELETE FROM ledger_refused WHERE CAST(:source AS TEXT) IS NULL OR source = :source
RETURNING number;

-- name: clear_refused_by_number
-- The same, among those with these numbers.
DELETE FROM ledger_refused
WHERE number IN (SELECT n.number FROM rows(:numbers, number BIGINT) n)
    AND (CAST(:source AS TEXT) IS NULL OR source = :source)
RETURNING number;
