"""Where the checks run: each in processes of its own, within the time that is left."""

import dataclasses
import math
import sys
from collections.abc import Callable
from pathlib import Path

from timetrial.benchmarks.suite import launching
from timetrial.common import processes

ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
#: For a check that runs beside others. JAX would take most of the GPU, and Inductor every core.
SHARING = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}


class Unfinished(Exception):
    """The time ran out, or a signal came."""


@dataclasses.dataclass(frozen=True)
class Bed:
    #: For what is kept.
    folder: Path
    scratch: Path
    #: `gpu`, or `cpu` in a rehearsal.
    platform: str
    seconds_left: Callable[[], float] = lambda: math.inf
    stop: processes.Stop = dataclasses.field(default_factory=processes.Stop)

    def run(self, log: str, module: str, *arguments: object, **env: str) -> str | None:
        """Runs a module in the folder of its log. Returns why it failed, or None."""
        if self._is_over():
            raise Unfinished("it didn't get its turn")
        path = self.folder / f"{log}.log"
        command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
        path.parent.mkdir(exist_ok=True)
        env |= ON_THE_CPU if self.platform == "cpu" else {}
        failure = launching.run(command, path.parent, env, path, self.seconds_left(), self.stop)
        if failure and self._is_over():
            raise Unfinished(f"it was cut short. See {log}.log")
        return failure and f"{failure.rstrip('.')}. See {log}.log"

    def _is_over(self) -> bool:
        return bool(self.stop.signal) or self.seconds_left() <= 0
