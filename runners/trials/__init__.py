"""Private: one timed trial, from its set-up to its result."""
