-- Version 0.2 gave the files of every PostgreSQL ledger this name. A new ledger has no rows yet.
INSERT INTO ledger_names SELECT 'receiver'
WHERE EXISTS (SELECT 1 FROM ledger_tasks) OR EXISTS (SELECT 1 FROM ledger_tokens)
    OR EXISTS (SELECT 1 FROM ledger_dispatchers) OR EXISTS (SELECT 1 FROM ledger_retention);
