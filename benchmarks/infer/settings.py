"""The scenarios, and the limits and rates that they have by default."""

import dataclasses
import math

from timetrial.workloads import families
from timetrial.workloads.task import Task

SCENARIOS = ("offline", "server", "interactive")


@dataclasses.dataclass(frozen=True)
class Load:
    """Queries that arrive at random, and the limits on the 99th percentiles of their latencies."""

    target_qps: float
    ttft_limit_ms: float
    tpot_limit_ms: float


@dataclasses.dataclass(frozen=True)
class Settings:
    scenario: str
    framework: str
    precision: str
    batch_size: int
    min_duration_sec: float
    #: None in Offline, where all the samples arrive at once.
    load: Load | None
    uncached_baseline: bool = False


@dataclasses.dataclass(frozen=True)
class Defaults:
    min_duration_sec: float
    loads: dict[str, Load]


_DEFAULTS = {
    "sotu_lm": Defaults(10, {"server": Load(50, 500, 25), "interactive": Load(25, 125, 8)}),
    # The limits are those of MLPerf's llama3_1-8b.
    "finewebedu_lm": Defaults(60, {"server": Load(8, 2000, 100), "interactive": Load(4, 500, 30)}),
}


def defaults_for(task: Task) -> Defaults:
    """Those of the built-in workload whose model is nearest in size."""

    def distance(name: str) -> float:
        size = families.built_in()[name].config.param_spec().size
        return abs(math.log(size / task.config.param_spec().size))

    return _DEFAULTS[min(_DEFAULTS, key=distance)]
