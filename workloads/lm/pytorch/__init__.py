"""Private: the language model in PyTorch. `lm.jax` mirrors it."""
