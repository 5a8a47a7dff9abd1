"""Over several workloads: the mean speedup and the score, with bootstrap intervals.

Studies are resampled within each workload. The workloads are taken as given, so an interval says
what other seeds would show, and nothing of other workloads.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from timetrial.scoring import scores
from timetrial.scoring.intervals import WANTED_CONFIDENCE, Interval
from timetrial.scoring.verdicts import comparisons, rank_tests
from timetrial.scoring.verdicts.comparisons import BETTER, OPEN, WORSE
from timetrial.scoring.verdicts.measures import Sample

_RESAMPLES = 2000
_WITH_THREE_STUDIES = 0.9


@dataclasses.dataclass(frozen=True)
class MeanSpeedup:
    """The geometric mean over `count` workloads. `doubt` is why it has no interval, or no ratio."""

    ratio: float
    count: int
    interval: Interval | None = None
    doubt: str = ""


def mean_speedup(workloads: Sequence[Mapping[str, Sample]], name: str, base: str) -> MeanSpeedup:
    """A miss has no ratio, and a mean of the rest would reward it, so it leaves no mean."""
    ran = [one for one in workloads if name in one or base in one]
    doubts = [
        one[key].doubt for one in ran for key in (name, base) if key in one and one[key].is_emulated
    ]
    for key, who in ((name, ""), (base, "the baseline ")):
        missed = sum(key in one and not 0 < one[key].median < math.inf for one in ran)
        for count, what in ((missed, "missed"), (sum(key not in one for one in ran), "lacks")):
            doubts += [f"{who}{what} {count} of {len(ran)}"] * bool(count)
    if doubts or not ran:
        return MeanSpeedup(math.nan, len(ran), doubt=next(iter(doubts), "not run"))
    pairs = [(one[name].against(one[base]), one[base].against(one[name])) for one in ran]
    ratio = math.exp(np.mean([math.log(b.median / a.median) for a, b in pairs]))
    if doubt := next((side.doubt for pair in pairs for side in pair if side.doubt), ""):
        return MeanSpeedup(ratio, len(ran), doubt=doubt)
    interval = mean_ratio_interval([(b.studies, a.studies) for a, b in pairs], ratio)
    verdict = BETTER if interval.low > 1 else WORSE if interval.high < 1 else OPEN
    if not all(comparisons.holds(verdict, *pair) for pair in pairs):
        return MeanSpeedup(ratio, len(ran), doubt=comparisons.UNEQUAL_TUNING)
    return MeanSpeedup(ratio, len(ran), interval)


def mean_ratio_interval(pairs: Sequence[tuple[np.ndarray, np.ndarray]], ratio: float) -> Interval:
    rng = np.random.default_rng(0)
    tops, bottoms = (np.array([_medians(pair[side], rng) for pair in pairs]) for side in (0, 1))
    with np.errstate(divide="ignore", invalid="ignore"):
        lows, highs = np.exp(np.log(tops / bottoms[:, ::-1]).mean(axis=0))
    fewest = min(len(side) for pair in pairs for side in pair)
    lows, highs = np.where(np.isnan(lows), 0, lows), np.where(np.isnan(highs), math.inf, highs)
    return _percentiles(lows, highs, ratio, fewest)


def as_scored(sample: Sample) -> np.ndarray:
    """The score takes the eval that met the target, so a study's bracket reaches up to it.

    To the score a finished miss is a miss, and not a time that lies after its last eval.
    """
    scored = np.array([study.best.time_sec for study in sample.result.studies])
    finished = np.array([study.is_complete for study in sample.result.studies])
    lows = np.where(finished & np.isinf(scored), math.inf, sample.studies[:, 1])
    return np.stack([scored, lows, scored], axis=1)


def score_intervals(
    workloads: Sequence[Mapping[str, np.ndarray]], found: Mapping[str, float]
) -> dict[str, Interval]:
    """`workloads` has each entry's studies in seconds, and `found` its score."""
    rng = np.random.default_rng(0)
    medians = [{name: _medians(rows, rng) for name, rows in one.items()} for one in workloads]
    fewest = min(len(rows) for one in workloads for rows in one.values())
    never = np.full((2, _RESAMPLES), math.inf)
    result = {}
    for name, score in found.items():
        ratios = []
        for one in medians:
            rivals = np.min([never, *(m for other, m in one.items() if other != name)], axis=0)
            own = one.get(name, never)[::-1]  # Its slowest against their fastest, and the reverse.
            with np.errstate(divide="ignore", invalid="ignore"):
                ratio = np.where(own <= rivals, 1, own / rivals)
            ratios.append(np.where(np.isinf(own), math.inf, ratio))
        lows, highs = (scores.scores_of(end) for end in np.array(ratios).swapaxes(0, 1))
        result[name] = _percentiles(lows, highs, score, fewest)
    return result


def _medians(studies: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Resampled medians of the studies' lower ends, and of their upper ends."""
    drawn = rng.integers(len(studies), size=(_RESAMPLES, len(studies)))
    return np.median(studies[drawn, 1:], axis=1).T


def _percentiles(lows: np.ndarray, highs: np.ndarray, estimate: float, fewest: int) -> Interval:
    tail = (1 - WANTED_CONFIDENCE) / 2
    low = np.quantile(lows, tail, method="lower")
    high = np.quantile(highs, 1 - tail, method="higher")
    confidence = WANTED_CONFIDENCE if fewest >= rank_tests.MIN_UNPAIRED else _WITH_THREE_STUDIES
    return Interval(min(float(low), estimate), max(float(high), estimate), confidence)
