"""Private: errors, flags, storage, JSON and the machine's GPUs, shared by every other package."""
