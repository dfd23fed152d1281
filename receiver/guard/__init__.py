"""Makes an A2A agent recognise a repeated send, so that a lost answer never doubles its work."""

from receiver.guard.middleware import Guard

__all__ = ["Guard"]
