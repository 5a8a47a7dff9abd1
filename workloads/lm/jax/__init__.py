"""Private: the language model in JAX. `lm.pytorch` mirrors it."""

from timetrial.workloads.lm.jax.member import Model

__all__ = ["Model"]
