"""Intervals from order statistics, which need no model of the noise and can hold a miss.

A study's time is known only as a bracket. Taking the lower ends for an interval's lower end and
the upper ends for its upper end can only widen it, so each confidence here is a lower bound.
"""

import dataclasses
import math
from collections.abc import Sequence

MIN_STUDIES = 3
WANTED_CONFIDENCE = 0.95


@dataclasses.dataclass(frozen=True)
class Interval:
    low: float
    high: float
    confidence: float


def median_interval(brackets: Sequence[tuple[float, float]]) -> Interval:
    """Where the median study lies: the whole range, until there are enough studies to trim it."""
    count, rank = len(brackets), 1
    while _median_confidence(count, rank + 1) >= WANTED_CONFIDENCE:
        rank += 1
    lows, highs = (sorted(ends) for ends in zip(*brackets, strict=True))
    return Interval(lows[rank - 1], highs[-rank], _median_confidence(count, rank))


def _median_confidence(count: int, rank: int) -> float:
    """The sign test: each study falls below the median with probability one half."""
    return 1 - 2 * sum(math.comb(count, below) for below in range(rank)) / 2**count
