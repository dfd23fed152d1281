"""Faults under load, each followed by an audit. `python -m tests.crash` runs them."""
