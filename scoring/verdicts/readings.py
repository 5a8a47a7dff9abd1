"""One trial's value on one measure, with the least and the most that its evals allow.

Between two evals, a curve is taken to stray from the straight line by as much as it bends at the
evals nearby. Like runs with like evals err alike, so that is enough for them. Against a run with
closer evals it isn't, and a `wary` reading allows all of the gap, and dips that no eval saw.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from timetrial.scoring.trial_facts import TUNED
from timetrial.scoring.trials import Trial

# How many evals before a gap show the curve's bend there, and how many its noise.
_EVALS_FOR_BEND, _EVALS_FOR_NOISE = 3, 8
_LEAST_OPEN = 0.1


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


def to_target(trial: Trial, axis: str, wary: bool = False) -> Reading:
    """Where a field of `Eval` was when the target was crossed. Only seconds have a time budget."""
    assert trial.target
    budget = trial.record.budget_sec if axis == "time_sec" and trial.record else None
    rows = trial.evals_in_time if budget else trial.log.evals
    x, behind = [getattr(row, axis) for row in rows], _shortfalls(trial)[: len(rows)]
    hit = next((index for index, gap in enumerate(behind) if gap <= 0), len(rows))
    if hit == len(rows) and trial.diverged:
        return Reading(math.inf, budget, math.inf) if budget else WORST
    start, end = x[hit - 1] if hit else 0.0, x[hit] if hit < len(rows) else math.inf
    low = start
    if wary and (noise := _noise(x, behind, hit)):
        near = next((index for index in range(hit) if behind[index] <= 2 * noise), hit)
        low = x[near - 1] if near else 0.0
    if hit in (0, len(rows)) or math.isinf(behind[hit - 1]):
        return Reading(end, low, end)
    fall = behind[hit - 1] - behind[hit]
    value = start + (end - start) * behind[hit - 1] / fall
    if wary or start == end:
        return Reading(value, low, end)
    error = (end - start) * _bend(x, behind, hit) / fall
    return Reading(value, max(value - error, start), min(value + error, end))


def _shortfalls(trial: Trial) -> list[float]:
    """All on one scale, which can't be that of logs if a value has none."""
    assert trial.target
    values, target = [row.value for row in trial.log.evals], trial.target.value
    measure = trial.metric.shortfall if any(v <= 0 for v in values) else trial.metric.distance
    return [measure(value, target) for value in values]


def _turns(x: Sequence[float], y: Sequence[float], end: int, before: int) -> np.ndarray:
    """The changes of slope at the evals up to the one numbered `end`."""
    near = slice(max(end - before - 1, 0), end + 2)
    with np.errstate(all="ignore"):
        return np.diff(np.diff(y[near]) / np.diff(x[near]))


def _bend(x: Sequence[float], y: Sequence[float], end: int) -> float:
    """How far the curve may stray in the gap that ends at the eval `end`.

    That is four times what a parabola does, and about one standard deviation of white noise.
    Evals that happen to lie on a line still leave a share of the gap open.
    """
    turns = _turns(x, y, end, _EVALS_FOR_BEND)
    if len(turns) < 2 or not np.isfinite(turns).all():  # One turn may be small by chance.
        return math.inf
    bend = float(abs(turns).max()) * (x[end] - x[end - 1]) / 2
    return max(bend, _LEAST_OPEN * abs(y[end] - y[end - 1]))


def _noise(x: Sequence[float], y: Sequence[float], end: int) -> float:
    """The height of the curve's largest zigzag near the eval `end`. A smooth curve has none."""
    turns = _turns(x, y, end, _EVALS_FOR_NOISE)
    gaps = np.diff(x[max(end - _EVALS_FOR_NOISE - 1, 0) : end + 2])[1:-1]
    with np.errstate(all="ignore"):
        sizes = np.minimum(abs(turns[:-1]), abs(turns[1:])) * gaps / 2
        return float(sizes[(turns[:-1] * turns[1:] < 0) & np.isfinite(sizes)].max(initial=0))


def eval_gaps(trial: Trial) -> tuple[float, float]:
    """The gap between its evals, in steps and as a share of the steps so far. Evals that close
    in keep the share alike. It is the gap at the target, or else the usual one."""
    if not (rows := trial.log.evals):
        return math.inf, math.inf
    gaps = np.diff([0, *(row.step for row in rows)])
    gap = float(gaps[rows.index(trial.hit)] if trial.hit else np.median(gaps))
    return gap, gap / max(trial.hit.step, 1) if trial.hit else math.inf


def common_point(
    trials: Sequence[Trial], budget: Sequence[str], unit: str, same_work: bool
) -> Point:
    """The latest point at which runs of one budget can be compared. `same_work` rules out a time.

    It treats all entries alike, so choosing it from the data doesn't favour one of two equals.
    """
    stated = zip(budget, ("steps", unit), strict=True)
    if budgets := [f"{size} {name}" for size, name in stated if size]:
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


def at_point(trial: Trial, field: str, point: Point, sign: int = 1, wary: bool = False) -> Reading:
    """A field of `Eval` at the point, times `sign`. A run that diverged at any time is worst."""
    rows = trial.log.evals
    if trial.diverged:
        return WORST
    if not any(math.isfinite(getattr(row, field)) for row in rows):
        return UNKNOWN
    if math.isinf(point.at):
        return _exact(sign * getattr(rows[-1], field)) if trial.ran_to_its_end else UNKNOWN
    x, y = [getattr(row, point.axis) for row in rows], [sign * getattr(row, field) for row in rows]
    end = next((index for index, at in enumerate(x) if at >= point.at), None)
    if end is not None and x[end] == point.at:
        return _exact(y[end])
    if not end:
        return UNKNOWN
    share = (point.at - x[end - 1]) / (x[end] - x[end - 1])
    value = y[end - 1] + share * (y[end] - y[end - 1])
    if not math.isfinite(value):
        return WORST
    room = 2 * math.sqrt(share * (1 - share))  # The curve is pinned at both evals.
    error, noise = math.inf if wary else room * _bend(x, y, end), room * _noise(x, y, end)
    low, high = sorted(y[end - 1 : end + 1])
    return Reading(value, max(value - error, low - noise), min(value + error, high + noise))


def best_until(
    trial: Trial, field: str, point: Point, sign: int = 1, wary: bool = False
) -> Reading:
    """The best of the evals up to the point, and of the point itself."""
    there = at_point(trial, field, point, sign, wary)
    if there == UNKNOWN:
        return UNKNOWN
    rows = (row for row in trial.log.evals if getattr(row, point.axis) <= point.at)
    return min([there, *(_exact(sign * getattr(row, field)) for row in rows)])


def _exact(value: float) -> Reading:
    return Reading(value, value, value) if math.isfinite(value) else WORST
