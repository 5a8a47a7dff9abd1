"""Where documents come from. Each module turns one kind of `--source` into a `Source`."""
