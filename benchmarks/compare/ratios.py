"""The ratio of two speeds, its confidence interval, and the verdict.

A sample is one process. Steps within a process share its memory layout, its kernels and its luck,
so counting them would give an interval that is far too narrow.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from scipy import stats


@dataclasses.dataclass(frozen=True)
class Ratio:
    """B's speed over A's. With too few samples the interval is from 0 to infinity."""

    estimate: float
    low: float
    high: float


def speed_ratio(
    a: Sequence[float], b: Sequence[float], confidence: float, paired: bool = False
) -> Ratio:
    """Student's t interval on the logarithms: Welch's, or with `paired` that of the differences."""
    logs_a, logs_b = np.log(a), np.log(b)
    difference = float(logs_b.mean() - logs_a.mean())
    if min(len(a), len(b)) < 2:
        return Ratio(math.exp(difference), 0.0, math.inf)
    groups = [logs_b - logs_a] if paired else [logs_a, logs_b]
    variances = np.array([group.var(ddof=1) / len(group) for group in groups])
    margin = 0.0
    if variance := variances.sum():
        freedom = variance**2 / (variances**2 / [len(group) - 1 for group in groups]).sum()
        margin = stats.t.ppf((1 + confidence) / 2, freedom) * math.sqrt(variance)
    with np.errstate(over="ignore"):
        return Ratio(*map(float, np.exp([difference, difference - margin, difference + margin])))


def verdict(ratio: Ratio, tolerance: float) -> str:
    """Speeds within a factor of 1 + `tolerance` count as the same."""
    floor, ceiling = 1 / (1 + tolerance), 1 + tolerance
    if floor <= ratio.low and ratio.high <= ceiling:
        return "the same"
    if ratio.high < 1 and ratio.estimate < floor:
        return "slower"
    if ratio.low > 1 and ratio.estimate > ceiling:
        return "faster"
    return "inconclusive"
