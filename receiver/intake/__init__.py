"""The one way into the ledger, for pushes, streams, polls and files."""
