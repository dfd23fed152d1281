"""Handlers, and running them."""
