"""The language model, defined once and implemented in each framework."""
