"""What to start and resize, where, and why the other jobs wait."""
