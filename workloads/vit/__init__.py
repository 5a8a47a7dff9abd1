"""Private: the vision transformer."""
