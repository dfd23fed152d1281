"""Pruning, erasing and checking a ledger."""
