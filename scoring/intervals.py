"""Intervals from order statistics, which need no model of the noise and can hold a miss.

A study's time is known only as a bracket. Taking the lower ends for an interval's lower end and
the upper ends for its upper end can only widen it, so each confidence here is a lower bound.
"""

import dataclasses
import math
from collections.abc import Sequence

MIN_STUDIES = 3
_WANTED_CONFIDENCE = 0.95


@dataclasses.dataclass(frozen=True)
class Interval:
    low: float
    high: float
    confidence: float


def median_interval(brackets: Sequence[tuple[float, float]]) -> Interval:
    """Where the median study lies: the whole range, until there are enough studies to trim it."""
    count = len(brackets)
    rank = _rank(count)
    lows, highs = (sorted(ends) for ends in zip(*brackets, strict=True))
    return Interval(lows[rank - 1], highs[-rank], _median_confidence(count, rank))


def ratio_interval(
    top: Sequence[tuple[float, float]], bottom: Sequence[tuple[float, float]]
) -> Interval:
    """The ratios that two median intervals allow. It excludes 1 only if they don't overlap.

    The confidence holds if the two sides' times differ by a constant factor. With that factor
    divided out, every order of the pooled studies is equally likely, and the interval fails
    only in the orders that put one side's interval wholly above the other's.
    """
    a, b = median_interval(top), median_interval(bottom)
    failure = _chance_above(len(top), len(bottom)) + _chance_above(len(bottom), len(top))
    return Interval(
        a.low / b.high if a.low else 0.0, a.high / b.low if b.low else math.inf, 1 - failure
    )


def _rank(count: int) -> int:
    rank = 1
    while _median_confidence(count, rank + 1) >= _WANTED_CONFIDENCE:
        rank += 1
    return rank


def _median_confidence(count: int, rank: int) -> float:
    """The sign test: each study falls below the median with probability one half."""
    return 1 - 2 * sum(math.comb(count, below) for below in range(rank)) / 2**count


def _chance_above(count: int, other_count: int) -> float:
    """The chance that one side's interval starts above the end of the other's."""
    rank = _rank(count)
    fastest = rank + other_count - _rank(other_count)
    orders = sum(
        math.comb(count, own) * math.comb(other_count, fastest - own) for own in range(rank)
    )
    return orders / math.comb(count + other_count, fastest)
