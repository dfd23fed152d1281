-- The name tells this ledger's mark file from that of an earlier ledger in the same place.
INSERT INTO ledger_mark (name) VALUES (hex(randomblob(8)));
