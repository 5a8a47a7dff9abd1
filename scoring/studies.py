"""Which trials make a study: its points are rivals, and a point's seeds are replicates."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from timetrial.scoring.intervals import MIN_STUDIES
from timetrial.scoring.trials import INCOMPLETE, PRUNED, Trial

_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)


@dataclasses.dataclass(frozen=True)
class Study:
    """Trials of one folder, no two of which have the same point."""

    trials: tuple[Trial, ...]

    @property
    def best(self) -> Trial:
        """The fastest trial or, if all missed, the one that came closest."""
        return min(self.trials, key=lambda t: (t.time_sec, t.metric.shortfall(t.best_value, 0)))

    @property
    def seeds(self) -> set[str]:
        return {trial.seed for trial in self.trials if trial.seed}

    @property
    def points(self) -> frozenset[str]:
        return frozenset(trial.point for trial in self.trials if trial.seed)

    @property
    def is_complete(self) -> bool:
        return not any(trial.outcome in INCOMPLETE for trial in self.trials)


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def arrange(trials: Sequence[Trial]) -> tuple[list[Study], dict[Trial, str]]:
    """The studies that count among like trials, and why each other trial doesn't."""
    studies = _all_studies(trials)
    placed = {trial for study in studies for trial in study.trials}
    left_out = {t: "repeats another trial's point and seed" for t in trials if t not in placed}
    for find, reason in (
        (_confirmed_sweeps, "tuned a point that other seeds then ran"),
        (_fragments, "is a further seed for only some of its folder's points"),
        (_chosen, "has the seed that chose its point"),
        (_repeats, "repeats another study's seed"),
    ):
        found = find(studies)
        studies = [study for study in studies if study not in found]
        left_out |= {trial: reason for study in found for trial in study.trials}
    return studies, left_out


def with_choices(trials: Sequence[Trial]) -> list[Trial]:
    """Notes on each run of a single point whether a sweep picked that point on the same seed.

    The sweep may be in another experiment, mode or budget: a seed's luck carries over to those.
    """

    def run(trial: Trial) -> tuple[str | None, ...]:
        return trial.facts.get("plug-in"), trial.workload, trial.seed, trial.point

    chosen_in, alone = dict[Hashable, str](), set[Trial]()
    for alike in grouped(
        trials, lambda t: (t.place.submission, t.workload, frozenset(t.facts.items()))
    ).values():
        studies = _all_studies(alike)
        sweeps = [study for study in studies if len(study.points) > 1]
        picks = _picks(sweeps)
        tried = (trial for sweep in sweeps for trial in sweep.trials if trial.seed)
        chosen_in |= {run(t): t.place.submission for t in tried if t.point in picks}
        alone.update(t for study in studies if len(study.points) == 1 for t in study.trials)
    return [
        dataclasses.replace(trial, chosen_in=chosen_in.get(run(trial))) if trial in alone else trial
        for trial in trials
    ]


def _all_studies(trials: Sequence[Trial]) -> list[Study]:
    folders = grouped(trials, lambda trial: trial.place.study)
    return [Study(tuple(found)) for folder in folders.values() for found in _split(folder)]


def _split(folder: list[Trial]) -> list[list[Trial]]:
    """A seed that ran several points is a study. Any other trial joins the first without its point.

    So AlgoPerf's study, with a seed for each point, stays whole, as do logs without a record.
    """
    twins = grouped((t for t in folder if t.seed), lambda t: (t.seed, t.point)).values()
    # Which twin counts must not depend on its time, or repeating would buy a better one.
    once = [min(same, key=lambda t: t.outcome in (*INCOMPLETE, PRUNED)) for same in twins]
    by_seed = grouped(once, lambda trial: trial.seed).values()
    found = [{t.point: t for t in same} for same in by_seed if len(same) > 1]
    for trial in (same[0] for same in by_seed if len(same) == 1):
        if (study := next((one for one in found if trial.point not in one), None)) is None:
            found.append(study := {})
        study[trial.point] = trial
    studies = [list(study.values()) for study in found] or [[]]
    unknown = [trial for trial in folder if not trial.seed]
    if len(studies) > 1 and len({trial.point for trial in once}) == 1:
        return studies + [[trial] for trial in unknown]
    return [*studies[:-1], studies[-1] + unknown]


def _confirmed_sweeps(studies: list[Study]) -> list[Study]:
    """The sweeps whose pick later commands ran again, often enough to stand in for them."""
    for points in sorted(dict.fromkeys(s.points for s in studies if s.points), key=len):
        sweeps = [study for study in studies if len(study.points) > len(points)]
        tuning = {_origin(trial) for sweep in sweeps for trial in sweep.trials}
        later = {_origin(study.trials[0]) for study in studies if study.points == points} - tuning
        # A single one with the sweep's --rng_seed may be the next study, only just begun.
        is_apart = len(later) > 1 or {seed for seed, _ in later} - {seed for seed, _ in tuning}
        if is_apart and len(later) >= min(len(sweeps), MIN_STUDIES) and points & _picks(sweeps):
            return sweeps
    return []


def _origin(trial: Trial) -> tuple[str | None, str]:
    return (trial.record.rng_seed if trial.record else None), trial.place.study


def _fragments(studies: list[Study]) -> list[Study]:
    """The best of fewer points is no replicate of the best of all."""

    def is_part(study: Study, whole: Study) -> bool:
        in_one_folder = study.trials[0].place.study == whole.trials[0].place.study
        # A trial that died before it had a record may have had the point that is lacking.
        is_short = bool(study.points) and len(study.trials) < len(whole.points)
        return in_one_folder and study.points < whole.points and is_short

    return [study for study in studies if any(is_part(study, other) for other in studies)]


def _chosen(studies: list[Study]) -> list[Study]:
    """If there is no other, they stay, with their mark and no verdict."""
    found = [study for study in studies if any(trial.chosen_in for trial in study.trials)]
    return found if len(found) < len(studies) else []


def _repeats(studies: list[Study]) -> list[Study]:
    seeds: set[str] = set()
    repeats = []
    for study in sorted(studies, key=lambda study: not study.is_complete):
        if study.seeds & seeds:
            repeats.append(study)
        else:
            seeds |= study.seeds
    return repeats


def _picks(sweeps: Sequence[Study]) -> set[str]:
    """The points that won a study, or on the median over all, by any figure that a tuner uses."""
    picks = set()
    for trials in (*(sweep.trials for sweep in sweeps), [t for s in sweeps for t in s.trials]):
        by_point = grouped((trial for trial in trials if trial.seed), lambda trial: trial.point)
        medians = [
            np.median(list(map(_costs, same)), axis=0).tolist() for same in by_point.values()
        ]
        for costs in zip(*medians, strict=True):
            if math.isfinite(min(costs)[-1]):
                picks.add(list(by_point)[costs.index(min(costs))])
    return picks


def _costs(trial: Trial) -> list[tuple[float, float]]:
    """Each with a figure to break a tie. A run that stops at the target has no final one."""
    best, final, loss = trial.metric.shortfall(trial.best_value, 0), math.inf, math.inf
    has_final = not trial.target or trial.has_fixed_length
    if has_final and trial.log.evals and trial.ran_to_its_end and not trial.diverged:
        last = trial.log.evals[-1]
        final, loss = trial.metric.shortfall(last.value, 0), last.loss
    steps = trial.hit.step if trial.hit else math.inf
    return [(trial.time_sec, best), (steps, best), (0, final), (0, loss)]
