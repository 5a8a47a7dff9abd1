"""Private: the language model in PyTorch. `lm.jax` mirrors it."""

from timetrial.workloads.lm.pytorch.member import Model

__all__ = ["Model"]
