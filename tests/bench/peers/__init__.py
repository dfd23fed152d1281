"""Other ways to take a webhook. Each has an ASGI `app`, and keeps its data in the cwd."""
