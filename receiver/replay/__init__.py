"""Reading payload files, and feeding them to the intake."""
