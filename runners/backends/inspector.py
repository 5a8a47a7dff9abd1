"""What the referee needs from a framework."""

import abc
import contextlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from timetrial.workloads.lm.workload import LmWorkload

#: Gives the untouched twin of the workload, with the clock stopped.
TwinAside = Callable[[], AbstractContextManager[Any]]


class Inspector(abc.ABC):
    #: The framework's modules and classes that the model calls into.
    libraries: Sequence[Any]

    def __init__(self, workload: LmWorkload) -> None:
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
    def compare_training(
        self, params: Any, windows: np.ndarray, aside: TwinAside, judge: Callable[[float], None]
    ) -> None:
        """Gives `judge` the relative distance of `model_fn`'s logits from the twin's, now or in
        the next step. It must not change the training."""
