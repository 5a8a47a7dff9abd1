"""One trial's figure on one measure, with the least and the most that its evals allow."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from timetrial.common.metrics import PERPLEXITY
from timetrial.scoring.eval_log import Eval
from timetrial.scoring.trial_facts import TUNED
from timetrial.scoring.trials import Trial

# Evals further apart than this share of the run so far say too little of the curve between.
_WIDEST_GAP = 1 / 3


class Reading(NamedTuple):
    """A cost, so lower is better. An infinite `value` is a miss, a divergence or an unknown."""

    value: float
    low: float
    high: float


WORST = Reading(math.inf, math.inf, math.inf)
UNKNOWN = Reading(math.inf, -math.inf, math.inf)


@dataclasses.dataclass(frozen=True)
class Point:
    """Where runs are compared: where a field of `Eval` is `at`, or at their ends if infinite."""

    axis: str
    at: float
    label: str


def seconds_to_target(trial: Trial) -> Reading:
    return Reading(trial.time_sec, trial.earliest_sec, trial.time_sec)


def work_to_target(trial: Trial, axis: str) -> Reading:
    """Steps or tokens, interpolated. The time budget plays no part."""
    assert trial.target
    before = None
    for row in trial.log.evals:
        if trial.target.shortfall(row.value) <= 0:
            return _crossing(trial, before, row, axis)
        before = row
    if trial.diverged:
        return WORST
    return Reading(math.inf, getattr(before, axis) if before else 0.0, math.inf)


def _crossing(trial: Trial, before: Eval | None, hit: Eval, axis: str) -> Reading:
    assert trial.target
    start, end = getattr(before, axis) if before else 0.0, getattr(hit, axis)
    if not before or not math.isfinite(before.value):
        return Reading(end, start, end)
    values = [before.value, trial.target.value, hit.value]
    if trial.metric == PERPLEXITY and min(values) > 0:  # So that it agrees with the loss.
        values = [math.log(value) for value in values]
    share = (values[0] - values[1]) / (values[0] - values[2]) if values[0] != values[2] else 1
    value = start + share * (end - start)
    return Reading(value, value, value) if _are_close(start, end) else Reading(value, start, end)


def common_point(trials: Sequence[Trial], unit: str, same_work: bool) -> Point:
    """The latest point at which runs of one budget can be compared. `same_work` rules out a time.

    It treats all entries alike, so choosing it from the data doesn't favour one of two equals.
    """
    steps, tokens = trials[0].budget
    stated = [(steps, "steps"), (tokens, unit)]
    if budgets := [f"{float(size):,.0f} {name}" for size, name in stated if size != "none"]:
        return Point("step", math.inf, f"at the budget of {' or '.join(budgets)}")
    limiting = _limiting(trials)
    timed_out = all(t.record and t.record.status == "out_of_time" for t in limiting)
    if limiting and timed_out and not same_work:
        at = min(trial.log.evals[-1].time_sec for trial in limiting)
        return Point("time_sec", at, f"after {at:,.1f} s, as all ran out of time")
    return common_work(trials, unit)


def common_work(trials: Sequence[Trial], unit: str) -> Point:
    """The last step that all runs got to, or the last token if their batch sizes differ."""
    limiting = _limiting(trials)
    sizes = {trial.facts.get("batch_size") for trial in limiting}
    counted = all(math.isfinite(trial.log.evals[-1].tokens) for trial in limiting)
    axis = "tokens" if counted and (len(sizes) > 1 or TUNED in sizes) else "step"
    ends = [getattr(trial.log.evals[-1], axis) for trial in limiting]
    at = min(filter(math.isfinite, ends), default=0.0)
    label = f"after {at:,.0f} {'steps' if axis == 'step' else unit}"
    return Point(axis, at, label + ", where the first run ended" * (len(set(ends)) > 1))


def _limiting(trials: Sequence[Trial]) -> list[Trial]:
    """A crash, or a pruned trial, must not drag every other run back to where it stopped."""
    alive = [trial for trial in trials if trial.log.evals and not trial.diverged]
    return [trial for trial in alive if trial.ran_to_its_end] or alive


def at_point(trial: Trial, field: str, point: Point, sign: int = 1) -> Reading:
    """A field of `Eval` at the point, times `sign`. A run that diverged at any time is worst."""
    rows = trial.log.evals
    if trial.diverged:
        return WORST
    if not any(math.isfinite(getattr(row, field)) for row in rows):
        return UNKNOWN
    if math.isinf(point.at):
        return _exact(sign * getattr(rows[-1], field)) if trial.ran_to_its_end else UNKNOWN
    index = next((i for i, row in enumerate(rows) if getattr(row, point.axis) >= point.at), None)
    if index is None:
        return UNKNOWN
    end, last = getattr(rows[index], point.axis), sign * getattr(rows[index], field)
    if end == point.at:
        return _exact(last)
    if index == 0:
        return UNKNOWN
    start, first = getattr(rows[index - 1], point.axis), sign * getattr(rows[index - 1], field)
    value = first + (last - first) * (point.at - start) / (end - start)
    if _are_close(start, end) or not math.isfinite(value):
        return _exact(value)
    return Reading(value, min(first, last), max(first, last))


def best_until(trial: Trial, field: str, point: Point, sign: int = 1) -> Reading:
    """The best of the evals up to the point, and of the point itself."""
    there = at_point(trial, field, point, sign)
    if there == UNKNOWN:
        return UNKNOWN
    rows = (row for row in trial.log.evals if getattr(row, point.axis) <= point.at)
    return min([there, *(_exact(sign * getattr(row, field)) for row in rows)])


def _are_close(start: float, end: float) -> bool:
    return end - start <= _WIDEST_GAP * end


def _exact(value: float) -> Reading:
    return Reading(value, value, value) if math.isfinite(value) else WORST
