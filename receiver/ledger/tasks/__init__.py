"""Reading tasks, and when to ask their agents about them."""
