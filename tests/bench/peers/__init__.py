"""What one would use instead. Each module has an ASGI `app`, and keeps its data in the cwd."""
