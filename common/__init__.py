"""Private: what every other package shares, such as errors, flags, signals and storage."""
