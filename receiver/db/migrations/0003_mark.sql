-- One row, by which a restored copy is told from the ledger that it was copied from.
CREATE TABLE ledger_mark (
    name TEXT NOT NULL,
    writes BIGINT NOT NULL DEFAULT 0,   -- SQLite only, as is the next. See db/sqlite_files.py
    is_open BIGINT NOT NULL DEFAULT 0,
    restored_at DOUBLE PRECISION        -- when it was last found to be a copy
);
