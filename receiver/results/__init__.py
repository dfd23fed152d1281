"""Waiting for results, reading them, and noticing when they are overdue."""
