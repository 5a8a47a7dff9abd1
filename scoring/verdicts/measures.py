"""The ways to judge an entry, and each entry's studies as a sample on one of them."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from timetrial.common.metrics import PERPLEXITY
from timetrial.scoring import intervals
from timetrial.scoring.results import Result
from timetrial.scoring.studies import Study
from timetrial.scoring.trials import INCOMPLETE, PRUNED, Trial
from timetrial.scoring.verdicts import rank_tests, readings
from timetrial.scoring.verdicts.readings import Reading

TO_TARGET = ("seconds", "steps", "tokens")
#: What `--metric` takes.
CHOICES = (*TO_TARGET, "loss")
#: Besides those: the workload's own metric where the loss is read, the best of that metric so far,
#: and the seconds that the same amount of training took.
METRIC, BEST, PACE = "metric", "best", "pace"

AXES = {"seconds": "time_sec", "steps": "step", "tokens": "tokens"}
# One cadence in seconds gives two runs of one speed gaps that differ by less than this.
_LIKE_GAPS = 1.25


@dataclasses.dataclass(frozen=True)
class Measure:
    """`sign` turns a value into a cost, and back. `basis` says where it was read."""

    key: str
    name: str
    basis: str
    sign: int = 1
    depends_on_clock: bool = False

    @property
    def is_ratio(self) -> bool:
        return self.key in (*TO_TARGET, PACE)

    @property
    def label(self) -> str:
        return f"{self.name} {self.basis}"


@dataclasses.dataclass(frozen=True)
class Sample:
    """One entry on one workload. A study counts with its best trial on this measure."""

    measure: Measure
    result: Result
    read: Callable[..., Reading]

    @functools.cached_property
    def by_trial(self) -> dict[Trial, Reading]:
        return {trial: self.read(trial) for trial in self.result.trials}

    @functools.cached_property
    def eval_gaps(self) -> np.ndarray:
        return np.median([readings.eval_gaps(study.best) for study in self.result.studies], axis=0)

    def against(self, *others: "Sample") -> "Sample":
        """This sample, with wider bounds if one of `others` has closer evals."""
        is_steady = self.measure.key == PACE  # Time grows with the steps, and has no dips.
        if is_steady or all(map(self._is_as_close_as, others)):
            return self
        return dataclasses.replace(self, read=functools.partial(self.read, wary=True))

    def _is_as_close_as(self, other: "Sample") -> bool:
        (steps, share), most = self.eval_gaps, _LIKE_GAPS * other.eval_gaps
        return steps <= most[0] or share <= most[1] < math.inf

    def best(self, study: Study) -> Trial:
        def cost(trial: Trial) -> tuple[float, float]:
            return self.by_trial[trial].value, trial.metric.shortfall(trial.best_value, 0)

        return min(study.trials, key=cost)

    @functools.cached_property
    def studies(self) -> np.ndarray:
        """A row of costs for each study, as `rank_tests` takes them."""
        return np.array([self._of_study(study) for study in self.result.studies])

    @property
    def costs(self) -> np.ndarray:
        """The same on the scale on which effects add up."""
        with np.errstate(divide="ignore"):
            return np.log(self.studies.clip(0)) if self.measure.is_ratio else self.studies

    @property
    def median(self) -> float:
        return self.measure.sign * rank_tests.median(self.studies[:, 0])

    @property
    def interval(self) -> intervals.Interval:
        found = intervals.median_interval(self.studies[:, 1:].tolist())
        low, high = sorted(self.measure.sign * end for end in (found.low, found.high))
        return intervals.Interval(low, high, found.confidence)

    @property
    def finite_count(self) -> int:
        return int(np.isfinite(self.studies[:, 0]).sum())

    @property
    def is_emulated(self) -> bool:
        """Whether it is the time of an emulation, which says nothing of the real mode."""
        return self.measure.depends_on_clock and self.result.is_emulated

    @property
    def doubt(self) -> str:
        if self.is_emulated:
            return f"{self.result.facts['precision']} is emulated"
        if self.measure.depends_on_clock and any(t.shares_seconds for t in self.result.trials):
            return "seconds are shared"
        if self.measure.depends_on_clock and any(t.mixes_seconds for t in self.result.trials):
            return "seconds are mixed"
        return self.result.doubt

    @property
    def is_standard(self) -> bool:
        return self.result.is_standard_in(seconds=self.measure.depends_on_clock)

    @property
    def is_complete(self) -> bool:
        if self.measure.key in TO_TARGET:
            return self.result.is_complete
        unknown = (t for t, found in self.by_trial.items() if found == readings.UNKNOWN)
        return all(trial.outcome == PRUNED for trial in unknown)

    def _of_study(self, study: Study) -> Reading:
        best = self.by_trial[self.best(study)]
        rivals = [t for t in study.trials if math.isinf(best.value) or not self._is_out(t)]
        found = [self.by_trial[trial] for trial in rivals]
        return Reading(best.value, min(one.low for one in found), min(one.high for one in found))

    def _is_out(self, trial: Trial) -> bool:
        """Whether the trial will never have a value, so it can't have beaten one that does."""
        if math.isfinite(self.by_trial[trial].value):
            return False
        if self.measure.key in TO_TARGET:
            return trial.outcome not in INCOMPLETE
        return bool(trial.record and trial.record.stopped_by_caller)


def unit_of(trials: Sequence[Trial]) -> str:
    """What the logs' `tokens` count. Without any record, only the metric can tell."""
    otherwise = "tokens" if trials[0].metric == PERPLEXITY else "examples"
    return next((trial.record.unit for trial in trials if trial.record), otherwise)


def take(key: str, results: Mapping[str, Result], same_work: bool = False) -> dict[str, Sample]:
    """A sample for each of one workload's results whose logs have the measure `key`.

    Only samples with an equal `measure` can be compared. `same_work` reads no loss at a time.
    """
    by_budget = defaultdict(list)
    for name, result in results.items():
        by_budget[() if key in TO_TARGET else result.budget].append(name)
    found = {}
    for budget, names in by_budget.items():
        trials = [trial for name in names for trial in results[name].trials]
        measure, read = _reader(key, trials, budget, same_work)
        for name in names:
            if _has_value(key, results[name].trials):
                found[name] = Sample(measure, results[name], read)
    return {name: found[name] for name in results if name in found}


def _has_value(key: str, trials: Sequence[Trial]) -> bool:
    rows = [row for trial in trials for row in trial.log.evals]
    if key in TO_TARGET:
        counted = all(math.isfinite(getattr(row, AXES[key])) for row in rows)
        return bool(trials[0].target) and counted
    if key == "loss" and rows and not any(trial.diverged for trial in trials):
        return not all(math.isnan(row.loss) for row in rows)
    return True


def _reader(
    key: str, trials: Sequence[Trial], budget: Sequence[str], same_work: bool
) -> tuple[Measure, Callable[..., Reading]]:
    unit, metric = unit_of(trials), trials[0].metric
    if key in AXES:
        name = unit if key == "tokens" else key
        measure = Measure(key, name, "to target, interpolated", depends_on_clock=key == "seconds")
        return measure, functools.partial(readings.to_target, axis=AXES[key])
    if key == PACE:
        work = readings.common_work(trials, unit)
        basis = f"for {work.at:,.0f} {'steps' if work.axis == 'step' else unit}"
        measure = Measure(key, "seconds", basis, depends_on_clock=True)
        return measure, functools.partial(readings.at_point, field="time_sec", point=work)
    point = readings.common_point(trials, budget, unit, same_work)
    name = {"loss": "loss", METRIC: metric.name, BEST: f"best {metric.name}"}[key]
    sign = -1 if key != "loss" and metric.higher_is_better else 1
    read = readings.best_until if key == BEST else readings.at_point
    field = "loss" if key == "loss" else "value"
    measure = Measure(key, name, point.label, sign, point.axis == "time_sec")
    return measure, functools.partial(read, field=field, point=point, sign=sign)
