"""A family that a test adds to a copy of the package."""
