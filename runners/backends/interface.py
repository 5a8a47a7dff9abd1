"""What the trial loop needs from a framework."""

import abc
import random
import resource
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from timetrial.common import machine
from timetrial.runners.backends.inspector import Inspector
from timetrial.runners.base.ranks import Ranks
from timetrial.runners.checkpoints.codec import Codec
from timetrial.workloads.adapter import Adapter

#: The host may have this many unfinished steps queued on the device.
STEPS_AHEAD = 2


class Backend(abc.ABC):
    ranks: Ranks
    workload: Adapter

    @abc.abstractmethod
    def attach(self, workload: Adapter) -> None:
        """Sets the framework up for a trial of `workload`, with nothing compiled yet."""

    def seed(self, seed: int) -> None:
        """Seeds the global generators, which plug-ins use too."""
        random.seed(seed)
        np.random.seed(seed % 2**32)

    @abc.abstractmethod
    def keys(self, words: np.ndarray) -> list[Any]:
        """The `rng` arguments for rows of two uint32 words."""

    def place_state(self, optimizer_state: Any, params: Any) -> Any:
        """Puts a fresh optimizer state where the first step will leave it."""
        return optimizer_state

    def check_placement(self, params: Any) -> None:  # noqa: B027
        """Refuses parameters that a step left otherwise than the run claims."""

    @abc.abstractmethod
    def pace(self, params: Any) -> None:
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
    def checksum(self, params: Any) -> str: ...

    @abc.abstractmethod
    def is_fp32(self, params: Any) -> bool: ...

    @abc.abstractmethod
    def inspector(self) -> Inspector: ...

    @abc.abstractmethod
    def timing_compilation(self) -> AbstractContextManager[list[tuple[float, float]]]:
        """Collects when each piece of compiling starts and ends, in seconds. They may nest."""

    @abc.abstractmethod
    def threads(self) -> int:
        """How many this process computes with on the CPU."""

    @abc.abstractmethod
    def codecs(self, first_params: Any) -> Callable[[], Codec]:
        """Makes a codec for each save or load of the model that `init_model_fn` returned."""

    @abc.abstractmethod
    def start_trace(self, scratch: Path) -> None: ...

    @abc.abstractmethod
    def stop_trace(self, scratch: Path) -> Path:
        """Returns a gzipped trace that Perfetto opens."""

    @abc.abstractmethod
    def accelerator_kind(self) -> str: ...

    @abc.abstractmethod
    def accelerator_peak_bytes(self) -> int: ...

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
