"""Private: which trials a command asks for, and running them in turn."""
