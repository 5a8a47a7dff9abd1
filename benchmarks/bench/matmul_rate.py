"""The most that the devices multiply in a mode, as the yardstick of a row."""

import importlib
import math
import time
from collections.abc import Callable

from timetrial.runners.trials.setup import Setup

# The side of the square that each device multiplies. A smaller one would leave it partly idle.
_CPU_SIDE, _ACCELERATOR_SIDE = 2048, 8192
_TRIES = 5


def flops_per_sec(setup: Setup, limit: int | None) -> float:
    """The best try of the best way that the framework has, over all of the row's devices."""
    workload, ranks = setup.workload, setup.backend.ranks
    side = _CPU_SIDE if workload.platform == "cpu" else _ACCELERATOR_SIDE
    module = importlib.import_module(f"{__package__}.matmuls_{setup.job.options.framework}")

    def seconds(multiply: Callable[[], object]) -> float:
        ranks.gather(None)  # They may share cores, so they work at the same time.
        start = time.perf_counter()
        multiply()
        return max(ranks.gather(time.perf_counter() - start))

    tries = 1 + min(_TRIES, limit or _TRIES)  # The first may compile.
    best = min(seconds(way) for way in module.ways(workload, side) for _ in range(tries))
    return 2 * math.pow(side, 3) * workload.device_count / best
