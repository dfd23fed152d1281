"""Runs, and every change of their state."""
