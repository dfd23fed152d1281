"""The outbox: sends, replies and their one-task tokens."""
