"""A2A updates: their model, their dialects and their identity. Nothing here does I/O."""
