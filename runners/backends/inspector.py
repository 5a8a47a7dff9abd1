"""What the referee needs from a framework."""

import abc
import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from timetrial.workloads import spec
from timetrial.workloads.adapter import Adapter

#: Gives the untouched twin of the workload, with the clock stopped.
TwinAside = Callable[[], AbstractContextManager[Any]]


class Inspector(abc.ABC):
    #: The framework's modules and classes that the model calls into.
    libraries: Sequence[Any]

    def __init__(self, workload: Adapter) -> None:
        self.workload = workload

    @abc.abstractmethod
    def shapes(self, params: Any) -> dict[str, tuple[int, ...]]: ...

    @abc.abstractmethod
    def leaves(self, params: Any) -> Iterable[Any]: ...

    def note(self, params: Any) -> None:  # noqa: B027
        """Remembers what `init_model_fn` returned, for `is_altered`."""

    def is_altered(self, params: Any) -> bool:
        """Whether the parameters carry code or settings that they didn't at first."""
        return False

    def undisturbed(self) -> AbstractContextManager[Any]:
        """Holds off what a plug-in may have installed for all models."""
        return contextlib.nullcontext()

    def on_twin(self, twin: Any, params: Any) -> Any:
        """The same weights, as parameters of the twin."""
        return params

    @abc.abstractmethod
    def state_checksum(self, model: spec.ModelInitState) -> str:
        """Of what the model has besides its parameters, such as batch statistics."""

    @abc.abstractmethod
    def frozen_weights(self, model: spec.ModelInitState) -> list[Any]: ...

    @abc.abstractmethod
    def compare_training(
        self, model: spec.ModelInitState, aside: TwinAside, judge: Callable[[float], None]
    ) -> None:
        """Gives `judge` the `distance` of `model_fn`'s outputs from the twin's, now or in the
        next step. It must not change the training."""


def distance(found: Sequence[Any], expected: Sequence[Any]) -> float:
    """Relative, between two lists of fp32 arrays of either framework."""
    if [x.shape for x in found] != [x.shape for x in expected]:
        return math.inf
    gap = sum(float(((a - b) ** 2).sum()) for a, b in zip(found, expected, strict=True))
    return math.sqrt(gap / (sum(float((x**2).sum()) for x in expected) or 1))
