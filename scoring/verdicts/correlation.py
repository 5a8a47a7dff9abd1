"""Spearman's correlation between two rankings of a few entries, and its intervals."""

import math
import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from timetrial.scoring import text
from timetrial.scoring.intervals import WANTED_CONFIDENCE, Interval

#: With fewer, Fisher's z has no variance.
MIN_ENTRIES = 4
#: Each entry's two ranks, by its name.
Ranks = Mapping[str, tuple[float, float]]

_QUANTILE = (1 + WANTED_CONFIDENCE) / 2


def spearman(ranks: Ranks) -> float:
    """NaN if all entries tie in either ranking."""
    from scipy import stats  # Slow to import, and `score` needs only `interval`.

    both = np.array(list(ranks.values()))
    return float(stats.spearmanr(both).statistic) if np.ptp(both, axis=0).all() else math.nan


def interval(value: float, entries: int) -> Interval:
    """By Fisher's z, with the variance of Bonett and Wright."""
    inner = _imperfect(value, entries)
    return _around(
        value, inner, statistics.NormalDist().inv_cdf(_QUANTILE) * _error(inner, entries)
    )


def mean_interval(workloads: Sequence[Ranks]) -> Interval:
    """Of the mean correlation, by a jackknife that leaves an entry out of all workloads at once."""
    from scipy import stats

    names = sorted({name for ranks in workloads for name in ranks})
    without = [
        [spearman({key: pair for key, pair in ranks.items() if key != name}) for ranks in workloads]
        for name in names
    ]
    jackknife = math.sqrt((len(names) - 1) * np.nan_to_num(without).mean(axis=1).var())
    values, counts = [*map(spearman, workloads)], [*map(len, workloads)]
    inner = [*map(_imperfect, values, counts)]
    # A few entries may by chance show no spread, so the error is at least that of unrelated ones.
    errors = [(1 - one**2) * _error(one, count) for one, count in zip(inner, counts, strict=True)]
    error = max(jackknife, math.hypot(*errors) / len(workloads))
    centre = float(np.mean(inner))
    reach = stats.t.ppf(_QUANTILE, len(names) - 1) * error / (1 - centre**2)
    return _around(float(np.mean(values)), centre, reach)


def spelled(low: float, high: float) -> str:
    low, high = text.outwards(low, high, 2)
    return f"{low:z.2f} to {high:z.2f}"


def _imperfect(value: float, entries: int) -> float:
    """A perfect correlation has an infinite z, so it counts as half a swap of two neighbours."""
    most = 1 - 6 / (entries**3 - entries)
    return min(max(value, -most), most)


def _error(value: float, entries: int) -> float:
    return math.sqrt((1 + value**2 / 2) / (entries - 3))


def _around(value: float, centre: float, reach: float) -> Interval:
    low, high = (math.tanh(math.atanh(centre) + side * reach) for side in (-1, 1))
    return Interval(min(low, value), max(high, value), WANTED_CONFIDENCE)
