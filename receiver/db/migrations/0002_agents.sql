-- What is known of each source's agent. All processes share it, and it outlives a restart.
CREATE TABLE ledger_agents (
    source TEXT PRIMARY KEY,
    profile TEXT,                    -- JSON of agents.profile.Profile. NULL until the card was sought
    name TEXT,                       -- this and the next three repeat the profile, for reports
    binding TEXT,
    version TEXT,
    updates TEXT,
    pushes_arrive BIGINT NOT NULL DEFAULT 0,  -- 1: the process that follows tasks has had a push
    last_error TEXT,                 -- NULL while calls succeed
    failing_since DOUBLE PRECISION
) WITHOUT ROWID;

-- How the task's updates were asked for: 'push', 'stream' or 'poll'. NULL: it is known from pushes.
ALTER TABLE ledger_tasks ADD COLUMN follow TEXT;
-- The seconds without a new update that will have passed at `reconcile_at`.
ALTER TABLE ledger_tasks ADD COLUMN quiet_for DOUBLE PRECISION;

-- How often the agent has refused a reply. Each refusal gives the next try a new message id.
ALTER TABLE ledger_sends ADD COLUMN refusals BIGINT NOT NULL DEFAULT 0;
