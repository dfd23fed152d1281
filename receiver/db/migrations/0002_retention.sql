-- One row: how far background pruning trusts the clock. See ledger/retention.py.
CREATE TABLE ledger_retention (
    id BIGINT PRIMARY KEY,                 -- always 1
    clock_at DOUBLE PRECISION NOT NULL,    -- what the clock said at the last pruning
    trusted_at DOUBLE PRECISION NOT NULL   -- the time from which ages were counted then
) WITHOUT ROWID;
