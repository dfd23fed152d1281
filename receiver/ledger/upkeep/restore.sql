-- name: last_restore
-- When the ledger was last found to be a restored copy.
SELECT restored_at FROM ledger_mark;

-- name: note_restore
-- Store that time.
UPDATE ledger_mark SET restored_at = :now;
