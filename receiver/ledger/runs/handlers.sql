-- name: known_handlers
-- The handlers of each app and of each dispatcher, as JSON, and the names of the paused ones.
SELECT 'app' AS kind, 0 AS place, subscriptions FROM ledger_apps
UNION ALL SELECT 'dispatcher', joined, subscriptions FROM ledger_dispatchers
UNION ALL SELECT 'paused', 0, name FROM ledger_handlers WHERE paused = 1;

-- name: apps
-- The handlers of each app.
SELECT name, subscriptions FROM ledger_apps;

-- name: put_app
-- Store an app's handlers.
INSERT INTO ledger_apps (name, subscriptions) VALUES (:name, :subscriptions)
ON CONFLICT (name) DO UPDATE SET subscriptions = excluded.subscriptions;

-- name: remove_app
-- Forget an app that has no handler left.
DELETE FROM ledger_apps WHERE name = :name;

-- name: shrink_dispatcher
-- Take a retired handler from a dead dispatcher.
UPDATE ledger_dispatchers SET subscriptions = :subscriptions WHERE owner = :owner;

-- name: set_paused
-- Pause or resume a handler.
INSERT INTO ledger_handlers (name, paused) VALUES (:name, :paused)
ON CONFLICT (name) DO UPDATE SET paused = excluded.paused;

-- name: dispatchers
-- The dispatchers that are alive, or whose attempts have not been recovered yet.
SELECT owner, lock_number, subscriptions, joined, in_process FROM ledger_dispatchers;
