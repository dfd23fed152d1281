"""Small helpers that know nothing of A2A or the ledger."""
