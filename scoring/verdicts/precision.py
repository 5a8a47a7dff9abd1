"""The precision study: what each mode costs each optimizer, and whether it costs one more."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from timetrial.scoring.leaderboard import Column, Entry
from timetrial.scoring.optimizers import Optimizer
from timetrial.scoring.precisions import NUDGED
from timetrial.scoring.results import Result
from timetrial.scoring.verdicts import comparisons, measures, rank_tests
from timetrial.scoring.verdicts.comparisons import Comparison
from timetrial.scoring.verdicts.measures import Sample

COSTS = ("steps", "loss")
GAINS = ("seconds", measures.PACE)


@dataclasses.dataclass(frozen=True)
class Effect:
    """One mode or format against its optimizer's highest precision. The dicts are keyed by measure.

    `per_seed` is the median size of the change within one seed, whatever its direction, which is
    what the control is a yardstick for. `interactions` are these changes less the baseline's.
    """

    optimizer: Optimizer
    entry: Entry
    reference: Entry
    samples: dict[str, tuple[Sample, Sample]]
    changes: dict[str, Comparison]
    per_seed: dict[str, float]
    interactions: dict[str, Comparison]

    @property
    def mode(self) -> str:
        return self.entry.fact("precision")

    @property
    def results(self) -> tuple[Result, Result]:
        """The entry's and the reference's."""
        own, reference = self.samples[measures.PACE]  # Every log has this measure.
        return own.result, reference.result


def study(
    optimizers: Sequence[Optimizer],
    baseline: Entry | None,
    column: Column,
    margins: Mapping[str, float],
) -> list[Effect]:
    ran = [(one, [e for e in one.entries if column.name in e.results]) for one in optimizers]
    steps = [(one, entry, own[0]) for one, own in ran for entry in own[1:]]
    results = {e.name: e.results[column.name] for _, *pair in steps for e in pair}
    samples = {key: measures.take(key, results, same_work=True) for key in (*COSTS, *GAINS)}

    def sides(entry: Entry, reference: Entry) -> dict[str, tuple[Sample, Sample]]:
        both = {key: s for key, s in samples.items() if entry.name in s and reference.name in s}
        return {key: (s[entry.name], s[reference.name]) for key, s in both.items()}

    def modes(entry: Entry, reference: Entry) -> tuple[str, str]:
        return entry.fact("precision"), reference.fact("precision")

    usual = {modes(e, r): sides(e, r) for one, e, r in steps if baseline in one.entries}
    effects = []
    for optimizer, entry, reference in steps:
        own = sides(entry, reference)
        theirs = usual.get(modes(entry, reference), {})
        if baseline in optimizer.entries or entry.fact("precision").startswith(NUDGED):
            theirs = {}
        changes = {key: comparisons.compare(*own[key], margins.get(key)) for key in own}
        per_seed = {key: _per_seed(*own[key]) for key in COSTS if key in own}
        interactions = {
            key: interaction(own[key], theirs[key], margins.get(key))
            for key in COSTS
            if key in own and key in theirs
        }
        effects.append(Effect(optimizer, entry, reference, own, changes, per_seed, interactions))
    return effects


def interaction(
    own: tuple[Sample, Sample], theirs: tuple[Sample, Sample], margin: float | None = None
) -> Comparison:
    """Two optimizers' changes by study, as two samples: a difference of differences."""
    sides = (*own, *theirs)
    for side in sides:
        if side.measure != sides[0].measure:
            return comparisons.compare(sides[0], side)
    doubts = [side.doubt for side in sides if side.doubt]
    if any(mode.result.tuning != highest.result.tuning for mode, highest in (own, theirs)):
        doubts.append(comparisons.UNEQUAL_TUNING)
    found = comparisons.judge(
        sides[0].measure,
        _changes(*own),
        _changes(*theirs),
        size=theirs[1].median,
        margin=margin,
        doubt=next(iter(doubts), ""),
    )
    return dataclasses.replace(found, effect=comparisons.unless_open(found.effect, found.interval))


def _changes(sample: Sample, reference: Sample) -> np.ndarray:
    """By seed. Without shared seeds any fixed order gives independent changes, only noisier."""
    sample, reference = sample.against(reference), reference.against(sample)
    if (pairs := comparisons.paired_differences(sample, reference)) is not None:
        return pairs
    count = min(len(sample.costs), len(reference.costs))
    return rank_tests.subtract(sample.costs[:count], reference.costs[:count])


def _per_seed(sample: Sample, reference: Sample) -> float:
    pairs = comparisons.paired_differences(sample, reference)
    if pairs is None or sample.measure != reference.measure:
        return math.nan
    return rank_tests.median(np.where(np.isinf(pairs).any(axis=1), math.inf, abs(pairs[:, 0])))
