-- What is known of each source's agent. All processes share it, and it outlives a restart.

CREATE TABLE ledger_agents (
    source TEXT PRIMARY KEY,
    settings TEXT NOT NULL,          -- digest of the settings under which the rest was learned
    profile TEXT,                    -- JSON of following.AgentProfile. NULL until the card was read
    last_error TEXT,                 -- NULL while calls succeed
    failing_since DOUBLE PRECISION
) WITHOUT ROWID;
