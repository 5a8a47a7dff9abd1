"""One entry against another on one measure: by how much, and whether the runs can tell."""

import dataclasses
import math

import numpy as np

from timetrial.scoring.intervals import WANTED_CONFIDENCE, Interval
from timetrial.scoring.results import Result
from timetrial.scoring.studies import Study
from timetrial.scoring.verdicts import rank_tests
from timetrial.scoring.verdicts.measures import Measure, Sample

BETTER, WORSE, SAME, OPEN = "better", "worse", "same", "open"
#: The largest change that is called "the same" by default, as a share of the reference's figure.
RATIO_MARGIN, LOSS_MARGIN = 0.05, 0.005
UNEQUAL_TUNING = "unequal tuning"

_MAIN_FACTS = {"framework", "precision", "device"}
_FOLLOW_FROM_MAIN = {"platform", "realisation", "attention_kernel", "version", "sharding"}
_MOST_MORE_STUDIES = 100
_QUANTILES = ((1 + WANTED_CONFIDENCE) / 2, 0.8)  # The test's, and the wanted power.
_EFFICIENCY = 3 / math.pi  # Of either rank test against the t test, with normal noise.


@dataclasses.dataclass(frozen=True)
class Comparison:
    """`effect` and `interval` are the entry's cost less the reference's, in logs for a ratio.

    `doubt` is why no verdict was possible, whatever the interval. `within` is the largest change
    that the interval allows, as a share. `differences` are what else may explain the effect.
    """

    measure: Measure
    effect: float
    interval: Interval
    verdict: str
    within: float = math.inf
    doubt: str = ""
    advice: str = ""
    is_paired: bool = False
    differences: tuple[str, ...] = ()

    @property
    def speedup(self) -> float:
        return math.exp(-self.effect) if math.isfinite(self.effect) else math.nan

    @property
    def speedup_interval(self) -> Interval:
        found = self.interval
        return Interval(math.exp(-found.high), math.exp(-found.low), found.confidence)


def compare(sample: Sample, reference: Sample, margin: float | None = None) -> Comparison:
    unfit = [side.doubt for side in (sample, reference) if side.is_emulated]
    if unfit := unfit + ["different budgets"] * (sample.measure != reference.measure):
        nothing = Interval(-math.inf, math.inf, 0)
        return Comparison(sample.measure, math.nan, nothing, OPEN, doubt=unfit[0])
    sample, reference = sample.against(reference), reference.against(sample)
    found = judge(
        sample.measure,
        sample.costs,
        reference.costs,
        pairs=paired_differences(sample, reference),
        size=reference.median,
        margin=margin,
        doubt=sample.doubt or reference.doubt,
    )
    if not (found.doubt or holds(found.verdict, sample, reference)):
        found = dataclasses.replace(found, verdict=OPEN, doubt=UNEQUAL_TUNING, advice="")
    if found.advice and not (sample.is_complete and reference.is_complete):
        found = dataclasses.replace(found, advice="finish the runs")
    return dataclasses.replace(found, differences=differences(sample.result, reference.result))


def holds(verdict: str, sample: Sample, reference: Sample) -> bool:
    """The best of more trials is ahead by luck alone, so only a verdict against it stands."""
    lead = sample.result.tuning - reference.result.tuning
    return not lead or verdict == (WORSE if lead > 0 else BETTER)


def judge(
    measure: Measure,
    costs: np.ndarray,
    reference: np.ndarray,
    *,
    pairs: np.ndarray | None = None,
    size: float = 1.0,
    margin: float | None = None,
    doubt: str = "",
) -> Comparison:
    """The verdict on two samples of costs. A margin on a difference is a share of `size`."""
    if margin is None:
        margin = RATIO_MARGIN if measure.is_ratio else LOSS_MARGIN
    size = abs(size) if math.isfinite(size) else 0.0
    if pairs is not None and len(pairs) >= rank_tests.MIN_PAIRS:
        effect, interval = rank_tests.paired(pairs)
        effect, is_paired = unless_open(effect, interval), True
    else:
        effect, interval = rank_tests.unpaired(costs, reference, measure.is_ratio)
        is_paired = False
    reach = max(abs(interval.low), abs(interval.high))
    within = math.expm1(reach) if measure.is_ratio else reach / size if size else math.inf
    verdict, advice = OPEN, ""
    if doubt:
        pass
    elif not interval.low <= 0 <= interval.high:
        verdict = BETTER if interval.high < 0 else WORSE
    elif within <= margin and interval.confidence >= WANTED_CONFIDENCE:
        verdict = SAME
    else:
        room = math.log1p(margin) if measure.is_ratio else margin * size
        advice = advise(costs, reference, pairs, room)
    return Comparison(measure, effect, interval, verdict, within, doubt, advice, is_paired)


def unless_open(effect: float, interval: Interval) -> float:
    """Pairs of misses tie, so enough of them to open the interval drag the estimate to zero."""
    return effect if math.isfinite(interval.high - interval.low) else math.nan


def paired_differences(sample: Sample, reference: Sample) -> np.ndarray | None:
    """The differences by seed, if the two are one optimizer on the same seeds. Else None.

    The rule reads what was run and never a result: choosing the narrower of two intervals would
    give more false verdicts than either states. Two optimizers' runs soon part, whatever the seed.
    """
    a, b = sample.result, reference.result
    if any(a.facts.get(key) != b.facts.get(key) for key in ("plug-in", "batch_size")):
        return None
    places = {_setup(study): index for index, study in enumerate(b.studies) if study.seeds}
    found = [(i, places[key]) for i, one in enumerate(a.studies) if (key := _setup(one)) in places]
    if len(found) < min(len(a.studies), len(b.studies)):
        return None
    own, others = np.array(found).T
    return rank_tests.subtract(sample.costs[own], reference.costs[others])


def _setup(study: Study) -> frozenset[tuple[str | None, str]]:
    return frozenset((t.record.seed, t.point) for t in study.trials if t.record)


def differences(a: Result, b: Result) -> tuple[str, ...]:
    keys = [key for key in a.facts if b.facts.get(key, a.facts[key]) != a.facts[key]]
    if _MAIN_FACTS & set(keys):
        keys = [key for key in keys if key not in _FOLLOW_FROM_MAIN]
    if "plug-in" in keys:
        keys.remove("plug-in")
    elif a.points != b.points:
        keys.append("hyperparameters")
    if a.tuning != b.tuning:
        keys.append("trials per study")
    return tuple(keys)


def advise(a: np.ndarray, b: np.ndarray, pairs: np.ndarray | None, margin: float) -> str:
    """About how many more studies would settle a comparison, if they are like those so far.

    `pairs` are the differences by seed, if the rule would pair enough of them.
    """
    have = min(len(a), len(b))
    counts = np.arange(max(have + 1, rank_tests.MIN_UNPAIRED), have + _MOST_MORE_STUDIES + 1)
    if np.isfinite(a[:, [0, 2]]).all() and np.isfinite(b[:, [0, 2]]).all():
        spread = math.hypot(a[:, 0].std(ddof=1), b[:, 0].std(ddof=1))
        gap = _gap(rank_tests.all_differences(a, b), margin)
        enough = _detects(gap, spread, counts, 2 * counts - 2)
        if pairs is not None:
            gap = _gap(pairs, margin)
            if_paired = _detects(gap, pairs[:, 0].std(ddof=1), counts, counts - 1)
            enough = np.where(counts < rank_tests.MIN_PAIRS, enough, if_paired)
        if gap <= 0:
            return "needs closer evals"
    else:
        enough = _outranks(rank_tests.all_differences(a, b), counts)
        if not enough.any():
            return "too many misses"
    if not enough.any():
        return f"over {_MOST_MORE_STUDIES} more studies"
    more = int(counts[enough][0]) - have
    more = more if more < 20 else 5 * math.ceil(more / 5)
    return f"about {more} more {'study' if more == 1 else 'studies'}"


def _gap(differences: np.ndarray, margin: float) -> float:
    """The room for noise before the nearer verdict is lost: a direction, or "the same"."""
    low, high = rank_tests.median(differences[:, 1]), rank_tests.median(differences[:, 2])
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
