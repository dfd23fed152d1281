-- name: all_agents
-- How every source's agent is reached, and what is wrong.
SELECT source, name, binding, version, updates, last_error, failing_since FROM ledger_agents
ORDER BY source;

-- name: agent_profile
-- What was last learned about one agent.
SELECT profile FROM ledger_agents WHERE source = :source;

-- name: save_agent_profile
-- Replace what is known about one agent.
INSERT INTO ledger_agents (source, profile, name, binding, version, updates)
VALUES (:source, :profile, :name, :binding, :version, :updates)
ON CONFLICT (source) DO UPDATE
SET profile = excluded.profile, name = excluded.name, binding = excluded.binding,
    version = excluded.version, updates = excluded.updates;

-- name: note_agent_failure
-- Keep the latest error, and the time of the first in a row.
INSERT INTO ledger_agents (source, last_error, failing_since) VALUES (:source, :error, :now)
ON CONFLICT (source) DO UPDATE
SET last_error = excluded.last_error,
    failing_since = coalesce(ledger_agents.failing_since, excluded.failing_since);

-- name: agent_is_failing
-- Whether the last call to an agent has failed.
SELECT 1 FROM ledger_agents WHERE source = :source AND last_error IS NOT NULL;

-- name: note_agent_success
-- A call has succeeded.
UPDATE ledger_agents SET last_error = NULL, failing_since = NULL WHERE source = :source;

-- name: note_agent_pushes
-- Tell the processes that send whether an agent's pushes can be relied on.
INSERT INTO ledger_agents (source, pushes_arrive) VALUES (:source, :arrive)
ON CONFLICT (source) DO UPDATE SET pushes_arrive = excluded.pushes_arrive;
