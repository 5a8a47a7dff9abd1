"""Private: the translation model in JAX. `translation.pytorch` mirrors it."""

from timetrial.workloads.translation.jax.member import Model

__all__ = ["Model"]
