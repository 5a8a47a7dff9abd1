"""Like trials pooled by AlgoPerf's rule: a study's fastest trial, then the median study."""

import dataclasses
import math
import statistics
from collections import Counter

from timetrial.common.metrics import ONLY_SECONDS
from timetrial.scoring import intervals
from timetrial.scoring.studies import Study
from timetrial.scoring.trials import CHOSEN, Trial


@dataclasses.dataclass(frozen=True)
class Result:
    """One entry on one workload. `left_out` has the trials that don't count, and why."""

    studies: list[Study]
    left_out: dict[Trial, str]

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
    def is_standard(self) -> bool:
        return not any(self.non_standard_reasons)

    def is_standard_in(self, seconds: bool) -> bool:
        """Trials that ran side by side, or changed devices, are standard in all but seconds."""
        only_seconds = all(reason.startswith(ONLY_SECONDS) for reason in self.non_standard_reasons)
        return self.is_standard if seconds else only_seconds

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
    def tuning(self) -> float:
        """The trials that a study has to choose from, on average."""
        return len(self.trials) / len(self.studies)

    @property
    def is_emulated(self) -> bool:
        return self.trials[0].is_emulated

    @property
    def budget(self) -> tuple[str, ...]:
        """As a reader is told it: in steps, which count batches, and in tokens. "" for none."""
        calls, tokens = self.trials[0].budget
        ended = [t for t in self.trials if t.ran_to_its_end and not t.diverged] or self.trials
        rates = sorted(trial.batches_per_call for trial in ended if trial.log.evals) or [1.0]
        steps = [] if calls == "none" else [float(calls) * rates[0], float(calls) * rates[-1]]
        sizes = (steps, [] if tokens == "none" else [float(tokens)])
        return tuple(" to ".join(dict.fromkeys(f"{n:,.0f}" for n in ends)) for ends in sizes)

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
        if any(trial.chosen_in for trial in self.trials):
            return CHOSEN
        if len(self.studies) < intervals.MIN_STUDIES:
            return f"under {intervals.MIN_STUDIES} studies"
        return "copied logs" if self.has_copied_logs else ""

    def recorded(self, field: str) -> float:
        """The median over studies of a field of the best trial's record, or NaN."""
        values = [getattr(study.best.record, field, None) for study in self.studies]
        known = [value for value in values if value is not None]
        return statistics.median(known) if known else math.nan
