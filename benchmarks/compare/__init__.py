"""Whether one set of `bench` records is slower than another, and what changed."""
