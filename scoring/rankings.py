"""The same entries, ranked on a small workload and on the real one that it stands for."""

import dataclasses
import itertools
import math
import posixpath
import re
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from timetrial.common.errors import UsageError
from timetrial.scoring import precisions, studies, text
from timetrial.scoring.leaderboard import Entry
from timetrial.scoring.results import Result
from timetrial.scoring.trials import INCOMPLETE, LATE, Trial
from timetrial.scoring.verdicts import correlation, measures, readings
from timetrial.scoring.verdicts.correlation import MIN_ENTRIES

#: What `timetrial run` adds to a plug-in's name.
_SUFFIX = re.compile(rf"_({'|'.join(precisions.MODES)}|reference)(_(state|weight)_\w+)?$")
OUTCOMES = ("reached", "missed", "diverged")
_REACHED, _MISSED, _DIVERGED = range(3)

Ran = Sequence[tuple[Entry, Result]]


class Standing(NamedTuple):
    """Lower is better. After a miss, `cost` is how far the best metric was from zero."""

    outcome: int
    cost: float


@dataclasses.dataclass(frozen=True)
class Ranking:
    """Of one workload. `unit` is what a trial spent until the target: seconds, steps or data."""

    results: Mapping[str, Result]
    unit: str

    @property
    def trials(self) -> list[Trial]:
        return [trial for result in self.results.values() for trial in result.trials]

    def studies(self, name: str) -> list[Standing]:
        complete = (study for study in self.results[name].studies if study.is_complete)
        return [min(map(self._standing, study.trials)) for study in complete]

    def median(self, name: str) -> Standing:
        """Between two studies with different outcomes, it is the worse."""
        found = sorted(self.studies(name))
        low, high = found[(len(found) - 1) // 2], found[len(found) // 2]
        is_alike = low.outcome == high.outcome
        return Standing(high.outcome, (low.cost + high.cost) / 2) if is_alike else high

    def value(self, name: str) -> float:
        """The median study's cost in `unit`, or its best metric after a miss."""
        (outcome, cost), metric = self.median(name), self.trials[0].metric
        return (cost, -cost if metric.higher_is_better else cost, math.nan)[outcome]

    def ranks(self) -> list[float]:
        return _ranks(map(self.median, self.results))

    def agreement(self) -> float:
        """The mean correlation between two single studies, or NaN if too few entries have two."""
        each, found = {name: self.studies(name) for name in self.results}, []
        for pair in itertools.combinations(range(max(map(len, each.values()))), 2):
            names = [name for name in each if len(each[name]) > pair[1]]
            if len(names) >= MIN_ENTRIES:
                both = (_ranks(each[name][study] for name in names) for study in pair)
                found.append(correlation.spearman(_by_name(names, *both)))
        return statistics.mean([*filter(math.isfinite, found)] or [math.nan])

    def _standing(self, trial: Trial) -> Standing:
        cost = trial.time_sec
        if trial.target and self.unit != "seconds":
            cost = readings.to_target(trial, "step" if self.unit == "steps" else "tokens").value
        if math.isfinite(cost):
            return Standing(_REACHED, cost)
        if trial.diverged or math.isnan(trial.best_value):
            return Standing(_DIVERGED, 0)
        return Standing(_MISSED, trial.metric.shortfall(trial.best_value, 0))


@dataclasses.dataclass(frozen=True)
class Match:
    """Both rankings have the same entries, in one order. `left_out` says why others are in none."""

    real: Ranking
    small: Ranking
    left_out: dict[str, str]

    @property
    def ranks(self) -> correlation.Ranks:
        return _by_name(self.real.results, self.real.ranks(), self.small.ranks())

    @property
    def problem(self) -> str:
        """Why there is no correlation, or "" if there is one."""
        if (count := len(self.real.results)) < MIN_ENTRIES:
            return f"it has {text.count(count, 'matching entry')}, and needs {MIN_ENTRIES}"
        for where, ranking in (("runs", self.small), ("reference", self.real)):
            if len(set(ranking.ranks())) == 1:
                return f"all of its entries tie in the {where}"
        return ""

    @property
    def has_unequal_budgets(self) -> bool:
        """Whether an entry that missed had less data than another, beyond a batch's rounding."""
        ended = (t for t in self.small.trials if t.ran_to_its_end and not t.diverged)
        sizes = {t: t.log.evals[-1].tokens for t in ended if t.log.evals and t.has_fixed_length}
        missed = (size for t, size in sizes.items() if not t.hit and t.outcome != LATE)
        return any(size < 0.95 * max(sizes.values()) for size in missed)


def match(real: Ran, small: Ran) -> Match:
    """Of the entries that ran two workloads."""
    # AlgoPerf's logs have no record, and their names no suffix.
    theirs = _by_entry(real, {_folder(e) for e, result in real if not result.trials[0].record})
    ours, left_out = _by_entry(small, theirs), {}
    for name in sorted(theirs.keys() | ours.keys()):
        if name not in ours or name not in theirs:
            left_out[name] = f"not in the {'reference' if name in ours else 'runs'}"
            continue
        for where, found in (("reference", theirs[name]), ("runs", ours[name])):
            entries, (result, *others) = zip(*found, strict=True)
            if others:
                raise UsageError(
                    f"{' and '.join(entry.name for entry in entries)} in the {where} are all the "
                    f"entry {text.printable(name)} on {result.trials[0].workload}. Keep one, or "
                    "give a folder that has only one."
                )
            if not any(study.is_complete for study in result.studies):
                why = next(t.outcome for t in result.trials if t.outcome in INCOMPLETE)
                left_out[name] = f"no complete study in the {where} ({why})"
    names = sorted(ours.keys() - left_out.keys())
    results = {name: ours[name][0][1] for name in names}
    trials = [trial for result in results.values() for trial in result.trials]
    # A real step's time grows with its batch, so a larger batch must be no head start.
    sizes = {trial.record.settings["batch_size"] for trial in trials if trial.record}
    unit = measures.unit_of(trials) if len(sizes) > 1 else "steps"
    reference = Ranking({name: theirs[name][0][1] for name in names}, "seconds")
    return Match(reference, Ranking(results, unit), left_out)


def _by_entry(ran: Ran, exact: Collection[str]) -> Mapping[str, Ran]:
    """By the folder's name, which loses its precision unless it is one of `exact`."""

    def name(pair: tuple[Entry, Result]) -> str:
        folder = _folder(pair[0])
        return folder if folder in exact else _SUFFIX.sub("", folder)

    return dict(studies.grouped(ran, name))


def _folder(entry: Entry) -> str:
    return posixpath.basename(entry.submission)


def _ranks(standings: Iterable[Standing]) -> list[float]:
    """From 1 for the best. Equals share their mean rank."""
    from scipy import stats  # Slow to import.

    found = list(standings)
    return stats.rankdata([*map(sorted(found).index, found)]).tolist()


def _by_name(names: Iterable[str], *ranks: Sequence[float]) -> correlation.Ranks:
    return {name: (one, other) for name, one, other in zip(names, *ranks, strict=True)}
