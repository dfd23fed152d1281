INSERT INTO ledger_mark (name) VALUES (hex(randomblob(8)));
