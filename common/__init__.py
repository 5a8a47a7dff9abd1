"""Private: errors, flags, storage and JSON, shared by every other package."""
