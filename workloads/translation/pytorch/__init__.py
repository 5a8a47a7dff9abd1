"""Private: the translation model in PyTorch. `translation.jax` mirrors it."""

from timetrial.workloads.translation.pytorch.member import Model

__all__ = ["Model"]
