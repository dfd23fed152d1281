"""Reading how far a task has come, and keeping its deadline."""
