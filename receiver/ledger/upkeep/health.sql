-- name: add_probe
-- Something to write, to learn whether writing works. No task has the number 0.
INSERT INTO ledger_details (task, position, payload) VALUES (0, 0, :padding);

-- name: remove_probe
-- Take it back.
DELETE FROM ledger_details WHERE task = 0;
