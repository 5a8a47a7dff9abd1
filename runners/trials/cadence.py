"""Evals that come closer together as the metric nears the target."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from timetrial.common.metrics import Metric
from timetrial.runners.base.options import Options
from timetrial.workloads.task import Task

#: Of the time so far. The step that ends a gap adds a little, and the two stay under 5%.
_CLOSEST_SHARE = 0.04
#: A metric may leave a plateau suddenly, as an error rate of 1 does.
_WIDEST_SHARE = 0.5
_FIRST_GAPS_IN_A_PERIOD = 8
#: Of the metric's whole way. Within it, noise may cross the target at any eval, even after a lull.
_NEAR_SHARE = 0.15
#: The most of the training time that these evals may cost a plug-in in `prepare_for_eval`.
_PREPARING_SHARE = 0.05


def gap_sec(
    evals: Sequence[Mapping[str, Any]],
    metric: Metric,
    target: float,
    period_sec: float,
    prepare_sec: float = 0,
) -> float:
    """The training time from the last eval to the next. Far from the target, it is half of what
    the target would take at the fastest that the metric has lately moved."""
    curve = [(row["score"], metric.distance(row[metric.column], target)) for row in evals]
    distances = [distance for _, distance in curve if distance < math.inf]
    if not distances or min(distances) <= 0:
        return period_sec
    now, distance = curve[-1]
    is_near = min(distances) < _NEAR_SHARE * distances[0]
    gap = 0 if is_near else max(_WIDEST_SHARE * now, period_sec / _FIRST_GAPS_IN_A_PERIOD)
    for (start, before), (end, after) in itertools.pairwise(curve[-3:]):
        if 0 < (moved := abs(after - before)) < math.inf:
            gap = min(gap, distance * (end - start) / moved / 2)
    return min(max(gap, _CLOSEST_SHARE * now, prepare_sec / _PREPARING_SHARE), period_sec)


def closes_in(task: Task, options: Options) -> bool:
    """Whether a new trial takes `gap_sec`. A cadence that AlgoPerf or a user states is kept."""
    flags = (options.eval_every_steps, options.eval_period_time_sec, options.skip_evals)
    if any(flags) or task.eval_every_steps or task.target is None:
        return False
    return not task.has_stated_period
