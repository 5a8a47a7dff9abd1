"""Everything that the tables, the figures and the report show, worked out once."""

import dataclasses
from collections.abc import Mapping

from timetrial.common.errors import UsageError
from timetrial.scoring import scores
from timetrial.scoring.intervals import Interval
from timetrial.scoring.leaderboard import Column, Entry, Leaderboard
from timetrial.scoring.optimizers import Optimizer, find_optimizers
from timetrial.scoring.trials import Trial
from timetrial.scoring.verdicts import comparisons, measures, overall, precision
from timetrial.scoring.verdicts.comparisons import Comparison
from timetrial.scoring.verdicts.measures import Sample


@dataclasses.dataclass(frozen=True)
class Workload:
    """`samples` and `compared` are keyed by measure, then entry. `entries` has the best first.

    `key` is the measure that leads: the one asked for, or the loss where there is no target.
    """

    column: Column
    key: str
    entries: list[Entry]
    samples: dict[str, dict[str, Sample]]
    compared: dict[str, dict[str, Comparison]]
    effects: list[precision.Effect]

    @property
    def trials(self) -> list[Trial]:
        return [t for entry in self.entries for t in entry.results[self.column.name].trials]

    @property
    def unit(self) -> str:
        return measures.unit_of(self.trials)

    @property
    def clock_remarks(self) -> str:
        """What an axis of seconds must add to its label."""
        modes = sorted({trial.facts["precision"] for trial in self.trials if trial.is_emulated})
        shared = ", shared between trials" * any(trial.shares_seconds for trial in self.trials)
        mixed = ", on changing devices" * any(trial.mixes_seconds for trial in self.trials)
        return shared + mixed + f", {' and '.join(modes)} emulated" * bool(modes)

    def label(self, key: str) -> str:
        """The measure's name, and where it was read if that is one place for all entries."""
        found = {sample.measure for sample in self.samples[key].values()}
        if len(found) == 1:
            return found.pop().label
        return f"{found.pop().name} at each entry's own budget" if found else key


@dataclasses.dataclass(frozen=True)
class Findings:
    """`means` is empty unless `key` is a ratio. The baseline's optimizer comes first."""

    board: Leaderboard
    key: str
    baseline: Entry
    optimizers: list[Optimizer]
    workloads: list[Workload]
    profiles: dict[str, scores.Profile]
    score_intervals: dict[str, Interval]
    means: dict[str, overall.MeanSpeedup]

    @property
    def ranked(self) -> list[Entry]:
        """The entries that ran with a target, the highest score first and those with none last."""
        order = {name: place for place, name in enumerate(self.profiles)}
        return sorted(self.board.timed.entries, key=lambda e: order.get(e.name, len(order)))


def find(
    board: Leaderboard, baseline: Entry, key: str | None, margin: float | None = None
) -> Findings:
    """`margin` replaces the default for "the same" on the measure `key`."""
    if key in measures.TO_TARGET and not board.timed.entries:
        raise UsageError(f"--metric={key} needs a target, and no run has one. Use --metric=loss.")
    asked, key = key, key or ("seconds" if board.timed.entries else "loss")
    margins = {} if margin is None else {key: margin}
    optimizers = sorted(find_optimizers(board), key=lambda one: baseline not in one.entries)
    workloads = [
        _workload(board, column, key, baseline, optimizers, margins)
        for column in board.columns
        if board.on(column)
    ]
    if asked and not any(workload.samples[key] for workload in workloads):
        column = {"steps": "global_step", "loss": "validation/loss"}.get(key, key)
        raise UsageError(f"--metric={key} needs the column {column!r}, which the logs lack.")
    profiles = scores.profiles(board)
    scored = [workload for workload in workloads if workload.column.scored]
    means, intervals = {}, {}
    if len(scored) > 1:
        intervals = _score_intervals(board, scored, profiles)
        if key in measures.TO_TARGET:
            samples = [workload.samples[key] for workload in scored]
            others = (e.name for e in board.timed.entries if e.name != baseline.name)
            means = {name: overall.mean_speedup(samples, name, baseline.name) for name in others}
    return Findings(board, key, baseline, optimizers, workloads, profiles, intervals, means)


def _workload(
    board: Leaderboard,
    column: Column,
    key: str,
    baseline: Entry,
    optimizers: list[Optimizer],
    margins: Mapping[str, float],
) -> Workload:
    key = key if column.has_target else "loss"
    results = {entry.name: result for entry, result in board.on(column)}
    keys = (*measures.CHOICES, measures.METRIC, measures.BEST)
    samples = {each: measures.take(each, results) for each in keys}
    compared = {
        each: {
            name: comparisons.compare(sample, found[baseline.name], margins.get(each))
            for name, sample in found.items()
            if name != baseline.name and baseline.name in found and each != measures.BEST
        }
        for each, found in samples.items()
    }

    def place(entry: Entry) -> tuple[object, ...]:
        sample = samples[key].get(entry.name)
        return (0, sample.measure.basis, sample.median) if sample else (1,)

    entries = sorted((entry for entry, _ in board.on(column)), key=place)
    effects = precision.study(optimizers, baseline, column, margins)
    return Workload(column, key, entries, samples, compared, effects)


def _score_intervals(
    board: Leaderboard, scored: list[Workload], profiles: Mapping[str, scores.Profile]
) -> dict[str, Interval]:
    """A doubt about an entry leaves it no interval, and all if it may have set a fastest time."""
    samples = [{n: s for n, s in one.samples["seconds"].items() if n in profiles} for one in scored]
    if not any(samples) or board.is_tuned_unequally:
        return {}
    for found in samples:
        fastest = min((sample.median for sample in found.values()), default=0)
        if any(
            s.doubt and s.finite_count and s.studies[:, 0].min() <= fastest for s in found.values()
        ):
            return {}
    doubted = {name for found in samples for name, sample in found.items() if sample.doubt}
    studies = [
        {name: overall.as_scored(sample.against(*found.values())) for name, sample in found.items()}
        for found in samples
    ]
    studies += [{} for column in board.columns if column.scored and not board.on(column)]
    return overall.score_intervals(
        studies, {name: one.score for name, one in profiles.items() if name not in doubted}
    )
