"""Intervals for a shift, by inverting SciPy's rank tests. Ranks can hold a miss; means can't.

A sample is an array with a row for each study: its value, and the least and the most that it could
be. The least go into an interval's lower end and the most into its upper end, which only widens it.
"""

import bisect
import functools
import math
from collections.abc import Callable

import numpy as np

from timetrial.scoring.intervals import MIN_STUDIES, WANTED_CONFIDENCE, Interval

#: The fewest with which each test can reach 95%.
MIN_UNPAIRED, MIN_PAIRS = 4, 6

_MOST_FOR_EXACT = 50


def subtract(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Row by row. Two misses tie in value, but their difference could be anything."""
    with np.errstate(invalid="ignore"):
        return _settle(a - b[..., [0, 2, 1]])


def all_differences(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return subtract(a[:, None], b[None]).reshape(-1, 3)


def median(values: np.ndarray) -> float:
    with np.errstate(invalid="ignore"):
        return float(np.median(values))


def unpaired(a: np.ndarray, b: np.ndarray, are_logs: bool = False) -> tuple[float, Interval]:
    """The difference of the medians, and the shifts that the Mann-Whitney test doesn't reject."""
    shift = median(a[:, 0]) - median(b[:, 0])
    if are_logs and math.isfinite(shift):  # An even count's median is a mean, and not of the logs.
        shift = math.log(median(np.exp(a[:, 0])) / median(np.exp(b[:, 0])))
    return shift, _interval(all_differences(a, b), shift, *_mann_whitney(len(a), len(b)))


def paired(differences: np.ndarray) -> tuple[float, Interval]:
    """The Hodges-Lehmann estimate, and the shifts that Wilcoxon's test doesn't reject."""
    first, second = np.triu_indices(len(differences))
    with np.errstate(invalid="ignore"):
        averages = _settle((differences[first] + differences[second]) / 2)
    shift = median(averages[:, 0])
    return shift, _interval(averages, shift, *_wilcoxon(len(differences)))


def _settle(rows: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(rows), [0, -math.inf, math.inf], rows)


def _interval(rows: np.ndarray, shift: float, trim: int, confidence: float) -> Interval:
    low, high = np.sort(rows[:, 1])[trim], np.sort(rows[:, 2])[-1 - trim]
    if math.isfinite(shift):  # So that no verdict contradicts the medians beside it.
        low, high = min(low, shift), max(high, shift)
    return Interval(float(low), float(high), confidence)


@functools.cache
def _mann_whitney(count: int, other_count: int) -> tuple[int, float]:
    if min(count, other_count) < MIN_STUDIES:
        return 0, 1 - 2 / math.comb(count + other_count, count)
    from scipy import stats  # Slow to import, and a first run has no use for it.

    method = "exact" if max(count, other_count) <= _MOST_FOR_EXACT else "asymptotic"

    def p_value(statistic: int) -> float:
        places = np.arange(count)
        beaten = np.clip(statistic - other_count * places, 0, other_count)
        sample = beaten - (places + 1) / (count + 1)
        return stats.mannwhitneyu(sample, np.arange(other_count), method=method).pvalue

    return _critical(p_value, count * other_count)


@functools.cache
def _wilcoxon(count: int) -> tuple[int, float]:
    from scipy import stats

    method = "exact" if count <= _MOST_FOR_EXACT else "asymptotic"

    def p_value(statistic: int) -> float:
        sample = []
        for rank in range(count, 0, -1):
            sample.append(rank if rank <= statistic else -rank)
            statistic -= max(sample[-1], 0)
        return stats.wilcoxon(sample, method=method).pvalue

    return _critical(p_value, count * (count + 1) // 2)


def _critical(p_value: Callable[[int], float], largest: int) -> tuple[int, float]:
    """The largest statistic that the test rejects (else 0), and the confidence that it gives.

    SciPy publishes neither null distribution, so `p_value` tests a sample made to have a statistic.
    """
    rejected = bisect.bisect_right(range(largest // 2), 1 - WANTED_CONFIDENCE, key=p_value)
    statistic = max(rejected - 1, 0)
    return statistic, 1 - float(p_value(statistic))
