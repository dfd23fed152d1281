"""The public listener's ASGI app."""
