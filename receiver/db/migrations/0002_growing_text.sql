-- Set where the payload leaves out the text of that earlier update, with which its own text begins.
ALTER TABLE ledger_updates ADD COLUMN base_seq BIGINT;
