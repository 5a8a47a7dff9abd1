"""Private: the language model in JAX. `lm.pytorch` mirrors it."""
