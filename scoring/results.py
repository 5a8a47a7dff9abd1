"""Like trials pooled by AlgoPerf's rule: a study's fastest trial, then the median study."""

import dataclasses
import math
import statistics
from collections import Counter
from collections.abc import Sequence

from timetrial.scoring import intervals
from timetrial.scoring.trials import INCOMPLETE, Trial


@dataclasses.dataclass(frozen=True)
class Study:
    name: str
    trials: tuple[Trial, ...]

    @property
    def best(self) -> Trial:
        """The fastest trial or, if all missed, the one that came closest."""
        return min(self.trials, key=lambda t: (t.time_sec, t.target.shortfall(t.best_value)))

    @property
    def bracket_sec(self) -> tuple[float, float]:
        return min(trial.earliest_sec for trial in self.trials), self.best.time_sec

    @property
    def seeds(self) -> set[str]:
        return {t.record.seed for t in self.trials if t.record and t.record.seed is not None}

    @property
    def is_complete(self) -> bool:
        return not any(trial.outcome in INCOMPLETE for trial in self.trials)


@dataclasses.dataclass(frozen=True)
class Spread:
    """Over studies. A miss is infinite, and what the logs lack is NaN."""

    median: float
    least: float
    most: float


@dataclasses.dataclass(frozen=True)
class Result:
    """One entry on one workload. `repeats` reuse a seed of `studies`, and don't count."""

    studies: tuple[Study, ...]
    repeats: tuple[Study, ...]

    @classmethod
    def of(cls, trials: Sequence[Trial]) -> "Result":
        names = dict.fromkeys(trial.place.study for trial in trials)
        found = [Study(n, tuple(t for t in trials if t.place.study == n)) for n in names]
        # Which repeat counts must not depend on its time, or repeating would buy a better one.
        seeds: set[str] = set()
        repeats = []
        for study in sorted(found, key=lambda study: not study.is_complete):
            if study.seeds & seeds:
                repeats.append(study)
            else:
                seeds |= study.seeds
        return cls(tuple(study for study in found if study not in repeats), tuple(repeats))

    @property
    def trials(self) -> list[Trial]:
        return [trial for study in self.studies for trial in study.trials]

    @property
    def facts(self) -> dict[str, str]:
        return self.trials[0].facts

    @property
    def time_sec(self) -> float:
        return statistics.median(study.best.time_sec for study in self.studies)

    @property
    def brackets_sec(self) -> list[tuple[float, float]]:
        return [study.bracket_sec for study in self.studies]

    @property
    def interval_sec(self) -> intervals.Interval:
        return intervals.median_interval(self.brackets_sec)

    @property
    def studies_reached(self) -> int:
        return sum(study.best.hit is not None for study in self.studies)

    @property
    def misses(self) -> Counter[str]:
        """How many trials ended in each way other than at the target."""
        return Counter(trial.outcome for trial in self.trials if not trial.hit)

    @property
    def is_complete(self) -> bool:
        return all(study.is_complete for study in self.studies)

    @property
    def is_standard(self) -> bool:
        return not any(self.non_standard_reasons)

    @property
    def non_standard_reasons(self) -> Counter[str]:
        reasons: Counter[str] = Counter()
        for trial in self.trials:
            if record := trial.record:
                reasons.update(set(record.non_standard))
                if trial.target != record.target:
                    reasons["scored against the given target, not the run's own"] += 1
        return reasons

    @property
    def trial_counts(self) -> list[int]:
        return sorted({len(study.trials) for study in self.studies})

    @property
    def has_tokens(self) -> bool:
        return all(math.isfinite(row.tokens) for trial in self.trials for row in trial.log.evals)

    @property
    def has_copied_logs(self) -> bool:
        """Without a recorded seed, equal clock readings are the only sign of a copied study."""
        clocks = [
            tuple(row.time_sec for row in study.best.log.evals)
            for study in self.studies
            if study.best.log.evals and not study.seeds
        ]
        return len(set(clocks)) < len(clocks)

    @property
    def doubt(self) -> str:
        """Why the interval comes with no confidence, or "" if it has one."""
        if len(self.studies) < intervals.MIN_STUDIES:
            return f"under {intervals.MIN_STUDIES} studies"
        return "copied logs" if self.has_copied_logs else ""

    def spread(self, field: str) -> Spread:
        """A field of the eval at which each study's best trial met the target."""
        hits = [study.best.hit for study in self.studies]
        values = [getattr(hit, field) if hit else math.inf for hit in hits]
        if any(math.isnan(value) for value in values):
            return Spread(math.nan, math.nan, math.nan)
        return Spread(statistics.median(values), min(values), max(values))

    def recorded(self, field: str) -> float:
        """The median over studies of a field of the best trial's record, or NaN."""
        values = [getattr(study.best.record, field, None) for study in self.studies]
        known = [value for value in values if value is not None]
        return statistics.median(known) if known else math.nan
