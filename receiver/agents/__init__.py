"""Calling agents, and following their tasks."""
