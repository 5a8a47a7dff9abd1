"""What the trial loop and the referee need from a framework."""

import abc
import contextlib
import dataclasses
import math
import pickle
import random
import resource
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from timetrial.common import machine
from timetrial.datasets.examples import Batch
from timetrial.runners.base.ranks import Ranks
from timetrial.runners.checkpoints.codec import Codec
from timetrial.runners.checkpoints.regrouping import Move, Regrouper
from timetrial.workloads import spec
from timetrial.workloads.adapter import Adapter
from timetrial.workloads.spec import ParameterContainer, RandomState

#: The host may have this many unfinished steps queued on the device.
STEPS_AHEAD = 2


@dataclasses.dataclass(eq=False)
class Inspector(abc.ABC):
    """What the referee needs from a framework."""

    workload: Adapter
    #: Gives the reference workload, which no plug-in has touched, with the clock stopped.
    using_reference: Callable[[], AbstractContextManager[Adapter]]
    judge: Callable[[float], None]
    #: The framework's modules and classes that the model calls into.
    libraries: ClassVar[Sequence[object]]

    @abc.abstractmethod
    def shapes(self, params: ParameterContainer) -> dict[str, tuple[int, ...]]: ...

    @abc.abstractmethod
    def leaves(self, params: ParameterContainer) -> Iterable[spec.Tensor]: ...

    def note(self, params: ParameterContainer) -> None:  # noqa: B027
        """Remembers what `init_model_fn` returned, for `is_altered`."""

    def checksum_in_bf16(self, params: ParameterContainer) -> str:
        """The backend's checksum after a cast, where a plug-in can cast the weights in place."""
        return ""

    def is_altered(self, params: ParameterContainer) -> bool:
        """Whether the parameters carry code or settings that they didn't at first."""
        return False

    def undisturbed(self) -> AbstractContextManager[Any]:
        """Holds off what a plug-in may have installed for all models."""
        return contextlib.nullcontext()

    def copy_to_reference(self, reference: Adapter, params: ParameterContainer) -> Any:
        """The same weights, as parameters of the reference model."""
        return params

    @abc.abstractmethod
    def state_checksum(self, model: spec.ModelInitState) -> str:
        """Of what the model has besides its parameters, such as batch statistics."""

    @abc.abstractmethod
    def frozen_weights(self, model: spec.ModelInitState) -> list[spec.Tensor]: ...

    @abc.abstractmethod
    def compare_training(self, model: spec.ModelInitState) -> None:
        """Gives `judge` the `distance` between `model_fn`'s outputs and the reference model's.

        It may wait for the next step to do so, and must not change the training.
        """


def distance(found: Sequence[spec.Tensor], expected: Sequence[spec.Tensor]) -> float:
    """Relative, between two lists of fp32 arrays of either framework."""
    if [x.shape for x in found] != [x.shape for x in expected]:
        return math.inf
    gap = sum(float(((a - b) ** 2).sum()) for a, b in zip(found, expected, strict=True))
    return math.sqrt(gap / (sum(float((x**2).sum()) for x in expected) or 1))


#: This process's numbers of each layer, flat and in fp32. They are copies, on the host.
Layers = dict[str, np.ndarray]
#: The gradients, and the workload's `format_losses`.
Pass = tuple[Layers, dict[str, dict[str, float]]]


@dataclasses.dataclass(eq=False)
class Meter(abc.ABC):
    """What the diagnostics need from a framework. Nothing here may change the training."""

    inspector: Inspector
    #: Whether the plug-in has touched any of the workload's code.
    is_touched: Callable[[], bool]

    @abc.abstractmethod
    def weights(self, params: ParameterContainer) -> Layers:
        """Of the layers that are trained."""

    @abc.abstractmethod
    def gradients(self, model: spec.ModelInitState, batch: Batch, smoothing: float) -> Pass:
        """Of the global batch's loss, from a pass of the runner's own."""

    def end_step(self) -> None:  # noqa: B027
        """On the clock, after each step but a process's first."""

    @abc.abstractmethod
    def optimizer_sec(self, steps_sec: float, batches: int) -> float | None:
        """The optimizer's part of the steps since the last call, which took that long in all."""


class Backend(abc.ABC):
    ranks: Ranks
    workload: Adapter
    inspector_type: type[Inspector]
    meter_type: type[Meter]

    @abc.abstractmethod
    def attach(self, workload: Adapter) -> None:
        """Sets the framework up for a trial of `workload`, with nothing compiled yet."""

    def seed(self, seed: int) -> None:
        """Seeds the global generators, which plug-ins use too."""
        random.seed(seed)
        np.random.seed(seed % 2**32)

    def generator_states(self) -> bytes:
        """Of the generators that `seed` seeds, to compare between ranks."""
        return pickle.dumps((random.getstate(), np.random.get_state()))

    @abc.abstractmethod
    def keys(self, seeds: np.ndarray) -> list[RandomState]:
        """A plug-in's `rng` argument for each row of `seeds`, which is a pair of uint32."""

    def place_state(self, optimizer_state: Any, params: ParameterContainer) -> Any:
        """Puts a fresh optimizer state where the first step will leave it."""
        return optimizer_state

    def check_placement(self, params: ParameterContainer) -> None:  # noqa: B027
        """Refuses parameters that a step left otherwise than the run claims."""

    def explain(self, error: BaseException) -> None:  # noqa: B027
        """Raises a message in place of a step's error, if the run's placement has caused it."""

    @abc.abstractmethod
    def pace(self, params: ParameterContainer) -> None:
        """Marks the end of a step, and waits until fewer than STEPS_AHEAD are unfinished."""

    @abc.abstractmethod
    def is_busy(self) -> bool:
        """Whether the device is still at a step whose end `pace` has marked. Doesn't wait."""

    @abc.abstractmethod
    def drain(self) -> None:
        """Waits for all queued device work."""

    @abc.abstractmethod
    def hold(self, value: Any) -> Any:
        """A logged value that `float` can read STEPS_AHEAD steps later, whatever happens to the
        original. Doesn't wait."""

    @abc.abstractmethod
    def checksum(self, params: ParameterContainer) -> str: ...

    @abc.abstractmethod
    def weight_types(self, params: ParameterContainer) -> set[str]:
        """Of the trained weights, such as `float32`."""

    @abc.abstractmethod
    def timing_compilation(self) -> AbstractContextManager[list[tuple[float, float]]]:
        """Collects when each piece of compiling starts and ends, in seconds. They may nest."""

    @abc.abstractmethod
    def threads(self) -> int:
        """How many this process computes with on the CPU."""

    @abc.abstractmethod
    def codecs(self, first_params: ParameterContainer) -> Callable[[], Codec]:
        """Makes a codec for each save or load of the model that `init_model_fn` returned."""

    @abc.abstractmethod
    def regrouper(self, move: Move, params: ParameterContainer) -> Regrouper:
        """For one checkpoint that another number of devices wrote."""

    @abc.abstractmethod
    def start_trace(self, scratch: Path) -> None: ...

    @abc.abstractmethod
    def stop_trace(self, scratch: Path) -> Path:
        """Returns a gzipped trace that Perfetto opens."""

    @abc.abstractmethod
    def accelerator_kind(self) -> str: ...

    @abc.abstractmethod
    def accelerator_peak_bytes(self) -> int: ...

    def uncounted_memory(self) -> AbstractContextManager[None]:
        """What the block allocates is left out of `accelerator_peak_bytes`, where it can be."""
        return contextlib.nullcontext()

    def devices(self) -> dict[str, Any]:
        on_cpu = self.workload.platform == "cpu"
        return {
            "platform": self.workload.platform,
            "kind": machine.cpu_kind() if on_cpu else self.accelerator_kind(),
            "count": self.workload.device_count,
            "processes": self.ranks.size,
            "threads": self.threads(),
        }

    def peak_memory_bytes(self) -> int:
        """Of one accelerator, or on a CPU of the whole process."""
        if self.workload.platform != "cpu":
            return self.accelerator_peak_bytes()
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
