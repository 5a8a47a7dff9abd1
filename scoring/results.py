"""Like trials pooled by AlgoPerf's rule: a study's fastest trial, then the median study."""

import dataclasses
import math
import statistics
from collections import Counter
from collections.abc import Sequence

from timetrial.scoring import intervals
from timetrial.scoring.trials import INCOMPLETE, SHARED_SECONDS, Trial


@dataclasses.dataclass(frozen=True)
class Study:
    name: str
    trials: tuple[Trial, ...]

    @property
    def best(self) -> Trial:
        """The fastest trial or, if all missed, the one that came closest."""
        return min(self.trials, key=lambda t: (t.time_sec, t.metric.shortfall(t.best_value, 0)))

    @property
    def seeds(self) -> set[str]:
        return {t.record.seed for t in self.trials if t.record and t.record.seed is not None}

    @property
    def is_complete(self) -> bool:
        return not any(trial.outcome in INCOMPLETE for trial in self.trials)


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
    def misses(self) -> Counter[str]:
        """How many trials ended in each way other than at the target."""
        return Counter(trial.outcome for trial in self.trials if not trial.hit)

    @property
    def is_complete(self) -> bool:
        return all(study.is_complete for study in self.studies)

    @property
    def has_divergence(self) -> bool:
        return any(trial.diverged for trial in self.trials)

    @property
    def is_standard(self) -> bool:
        return not any(self.non_standard_reasons)

    @property
    def is_standard_but_for_seconds(self) -> bool:
        return all(reason.startswith(SHARED_SECONDS) for reason in self.non_standard_reasons)

    @property
    def non_standard_reasons(self) -> Counter[str]:
        return Counter(reason for trial in self.trials for reason in set(trial.non_standard))

    @property
    def points(self) -> set[str]:
        return {trial.point for trial in self.trials if trial.record}

    @property
    def trial_counts(self) -> list[int]:
        return sorted({len(study.trials) for study in self.studies})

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

    def recorded(self, field: str) -> float:
        """The median over studies of a field of the best trial's record, or NaN."""
        values = [getattr(study.best.record, field, None) for study in self.studies]
        known = [value for value in values if value is not None]
        return statistics.median(known) if known else math.nan
