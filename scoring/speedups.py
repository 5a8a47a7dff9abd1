"""How much faster an entry is than the baseline, and whether the runs can tell."""

import dataclasses
import math
import statistics
from collections import Counter

from timetrial.common.errors import UsageError, unknown
from timetrial.scoring import intervals
from timetrial.scoring.board import Board, Entry
from timetrial.scoring.results import Result

PRECISIONS = ("fp32", "tf32", "bf16")

_USUAL_BASELINES = ("nadamw", "adamw")
_MAIN_FACTS = {"framework", "precision", "device"}
_FOLLOW_FROM_MAIN = {"platform", "realisation", "attention_kernel", "version", "sharding"}


@dataclasses.dataclass(frozen=True)
class Speedup:
    """`ratio` is the baseline's time over the entry's, and NaN if either is a miss.

    `verdict` is `faster`, `slower` or `not resolved`. `doubt` is why no verdict was possible,
    whatever the interval. `differences` are what else may explain the ratio, besides the plug-in.
    """

    ratio: float
    interval: intervals.Interval
    verdict: str
    doubt: str
    differences: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class MeanSpeedup:
    """The geometric mean over the `count` scored workloads on which both reached the target."""

    ratio: float
    count: int
    verdicts: Counter[str]


def choose_baseline(board: Board, name: str | None) -> Entry:
    if name is None:
        return min(board.entries, key=_preference)
    found = [entry for entry in board.entries if entry.name == name]
    found = found or [entry for entry in board.entries if entry.submission == name.rstrip("/")]
    if not found:
        raise UsageError(unknown("baseline", name, (entry.name for entry in board.entries)))
    if len(found) > 1:
        names = ", ".join(repr(entry.name) for entry in found)
        raise UsageError(f"--baseline={name} covers unlike runs. Choose from: {names}.")
    return found[0]


def _preference(entry: Entry) -> tuple[object, ...]:
    parts = entry.submission.lower().split("/")
    unusual = [not any(part.startswith(usual) for part in parts) for usual in _USUAL_BASELINES]
    return unusual, [entry.fact("precision") != mode for mode in PRECISIONS], entry.name


def speedup(result: Result, baseline: Result) -> Speedup:
    interval = intervals.ratio_interval(baseline.brackets_sec, result.brackets_sec)
    doubt = result.doubt or baseline.doubt
    verdict = "not resolved"
    if not doubt and not interval.low <= 1 <= interval.high:
        verdict = "faster" if interval.low > 1 else "slower"
    both_reached = all(0 < side.time_sec < math.inf for side in (result, baseline))
    ratio = baseline.time_sec / result.time_sec if both_reached else math.nan
    return Speedup(ratio, interval, verdict, doubt, _differences(result, baseline))


def against_baseline(entry: Entry, baseline: Entry, column: str) -> Speedup | None:
    """None for the baseline itself, and where one of the two didn't run the column."""
    if entry is baseline or column not in entry.results or column not in baseline.results:
        return None
    return speedup(entry.results[column], baseline.results[column])


def mean_speedup(board: Board, entry: Entry, baseline: Entry) -> MeanSpeedup:
    found = [against_baseline(entry, baseline, c.name) for c in board.columns if c.scored]
    ratios = [one.ratio for one in found if one and not math.isnan(one.ratio)]
    verdicts = Counter(one.verdict if one else "not compared" for one in found)
    ratio = statistics.geometric_mean(ratios) if ratios else math.nan
    return MeanSpeedup(ratio, len(ratios), verdicts)


def _differences(a: Result, b: Result) -> tuple[str, ...]:
    keys = [key for key in a.facts if b.facts.get(key, a.facts[key]) != a.facts[key]]
    if _MAIN_FACTS & set(keys):
        keys = [key for key in keys if key not in _FOLLOW_FROM_MAIN]
    if "plug-in" in keys:
        keys.remove("plug-in")
    elif _hyperparameters(a) != _hyperparameters(b):
        keys.append("hyperparameters")
    if a.trial_counts != b.trial_counts:
        keys.append("trials per study")
    return tuple(keys)


def _hyperparameters(result: Result) -> set[str]:
    return {trial.record.hyperparameters for trial in result.trials if trial.record}
