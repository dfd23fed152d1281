-- name: add_counts
-- Add to the totals and to the traffic.
INSERT INTO ledger_counts (minute, name, shard, value)
SELECT n.at_minute, n.name, :shard, n.value
FROM rows(:counts, at_minute BIGINT, name TEXT, value BIGINT) n WHERE true
ON CONFLICT (minute, name, shard) DO UPDATE SET value = ledger_counts.value + excluded.value;
