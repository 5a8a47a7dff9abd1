"""About how many more studies would settle a comparison, if they are like those so far."""

import math

import numpy as np

from timetrial.scoring.intervals import WANTED_CONFIDENCE
from timetrial.scoring.verdicts import ranks

_MOST = 100
_QUANTILES = ((1 + WANTED_CONFIDENCE) / 2, 0.8)  # The test's, and the wanted power.
_EFFICIENCY = 3 / math.pi  # Of either rank test against the t test, with normal noise.


def advice(a: np.ndarray, b: np.ndarray, pairs: np.ndarray | None, margin: float) -> str:
    """`pairs` are the differences by seed, if the rule would pair enough of them."""
    have = min(len(a), len(b))
    counts = np.arange(max(have + 1, ranks.MIN_UNPAIRED), have + _MOST + 1)
    if np.isfinite(a[:, [0, 2]]).all() and np.isfinite(b[:, [0, 2]]).all():
        spread = math.hypot(a[:, 0].std(ddof=1), b[:, 0].std(ddof=1))
        gap = _gap(ranks.all_differences(a, b), margin)
        enough = _detects(gap, spread, counts, 2 * counts - 2)
        if pairs is not None:
            gap = _gap(pairs, margin)
            if_paired = _detects(gap, pairs[:, 0].std(ddof=1), counts, counts - 1)
            enough = np.where(counts < ranks.MIN_PAIRS, enough, if_paired)
        if gap <= 0:
            return "needs closer evals"
    else:
        enough = _outranks(ranks.all_differences(a, b), counts)
        if not enough.any():
            return "too many misses"
    if not enough.any():
        return f"over {_MOST} more studies"
    more = int(counts[enough][0]) - have
    more = more if more < 20 else 5 * math.ceil(more / 5)
    return f"about {more} more {'study' if more == 1 else 'studies'}"


def _gap(differences: np.ndarray, margin: float) -> float:
    """The room for noise before the nearer verdict is lost: a direction, or "the same"."""
    low, high = ranks.median(differences[:, 1]), ranks.median(differences[:, 2])
    return max(low, -high, margin - max(-low, high))


def _detects(gap: float, spread: float, counts: np.ndarray, freedom: np.ndarray) -> np.ndarray:
    from scipy import stats

    needed = sum(stats.t.ppf(quantile, freedom) for quantile in _QUANTILES)
    return needed * spread <= gap * np.sqrt(_EFFICIENCY * counts)


def _outranks(differences: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Noether's formula, which needs only how often one side surely beat the other."""
    from scipy import stats

    lead = max((differences[:, 1] > 0).mean(), (differences[:, 2] < 0).mean()) - 0.5
    return stats.norm.ppf(_QUANTILES).sum() <= lead * np.sqrt(6 * counts)
