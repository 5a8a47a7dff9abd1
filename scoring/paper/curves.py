"""Curves over training: the validation metric, and what plug-ins logged in `measurements.csv`."""

import io
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from timetrial.common.errors import UsageError
from timetrial.common.metrics import Metric
from timetrial.scoring import files
from timetrial.scoring.eval_log import LOSS
from timetrial.scoring.findings import Workload
from timetrial.scoring.paper import drawing
from timetrial.scoring.paper.drawing import Pen
from timetrial.scoring.targets import Target
from timetrial.scoring.trials import Trial

Window = tuple[float, float]

VALIDATION_CAPTION = (
    "Each study's best trial: the median, and a band from the least to the most, for as long as "
    "every study ran. Thin lines go on from there. The first values are cropped."
)

_MOST_POINTS = 300
# A diverging run's values would overflow the renderer's coordinates.
_LARGEST_GAP = 1e100
LOGGED_CAPTION = "Logged by the plug-in, in the best trial of each entry's first study."
MOST_LOGGED_FIGURES = 12

_FILE = "measurements.csv"
_STEP = "global_step"
_RUNNERS_COLUMNS = (_STEP, "score", "tokens", "total_duration", "preemption_count")
_MOST_LOGGED_POINTS = 400


def axes_of(workload: Workload) -> dict[str, str]:
    """The fields of `Eval` to draw against, by name. Tokens only where they aren't steps again."""
    rows = [row for trial in workload.trials for row in trial.log.evals]
    found = {"steps": "step", "seconds": "time_sec"}
    if len({row.tokens / row.step for row in rows if row.step}) > 1 or workload.key == "tokens":
        found["tokens"] = "tokens"
    return {k: f for k, f in found.items() if all(math.isfinite(getattr(r, f)) for r in rows)}


def validation_figure(workload: Workload, axis: str, pens: Mapping[str, Pen]) -> Figure:
    samples = workload.samples[workload.key]
    best = {name: list(map(one.best, one.result.studies)) for name, one in samples.items()}
    first = workload.trials[0]
    field, metric = ("loss", LOSS) if workload.key == "loss" else ("value", first.metric)
    target = first.target if first.metric == metric else None
    window = _window([trial for trials in best.values() for trial in trials], field, metric, target)
    standard = {n: one.result.is_standard_in(axis == "time_sec") for n, one in samples.items()}
    found = drawing.new_figure(drawing.keys_of(drawing.marked(pens, standard)))
    axes = found.subplots()
    for name, trials in best.items():
        _draw(axes, pens[name], [_curve(trial, axis, field, metric, window) for trial in trials])
    if target:
        axes.axhline(target.value, color=drawing.INK, linewidth=0.6)
        axes.annotate(
            f"target {target.value:g}",
            (0.01, target.value),
            xycoords=("axes fraction", "data"),
            xytext=(0, 3 if metric.higher_is_better else -8),
            textcoords="offset points",
            fontsize=6.5,
        )
    labels = {
        "time_sec": "training time (s)",
        "tokens": f"training {workload.unit}",
        "step": "steps",
    }
    axes.set(xlabel=labels[axis] + workload.clock_remarks * (axis == "time_sec"), xlim=(0, None))
    axes.set(ylabel=drawing.side_label(f"validation {metric.name}"), ylim=window)
    drawing.round_ticks(axes.xaxis)
    drawing.round_ticks(axes.yaxis)
    return found


def _curve(
    trial: Trial, axis: str, field: str, metric: Metric, window: Window
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Its x and y, and whether it diverged, after which it stays far off the worse edge."""
    rows = trial.log.evals
    x, y = (np.array([getattr(row, name) for row in rows]) for name in (axis, field))
    reach = 1e4 * (window[1] - window[0])
    low, high = window[0] - reach, window[1] + reach
    worst = low if metric.higher_is_better else high
    y = np.where(np.isfinite(y), y.clip(low, high), worst)
    if trial.diverged:
        x, y = np.append(x, x[-1] if rows else 0), np.append(y, worst)
    return x, y, trial.diverged


def _draw(axes: Axes, pen: Pen, curves: Sequence[tuple[np.ndarray, np.ndarray, bool]]) -> None:
    """A median of only the studies that are still going would be a median of the slow ones."""
    curves = [curve for curve in curves if len(curve[0])]
    if not curves:
        return
    start = max(x[0] for x, _, _ in curves)
    ends = [x[-1] for x, _, diverged in curves if not diverged]
    end = min(ends, default=max(x[-1] for x, _, _ in curves))
    grid = np.unique(np.concatenate([x for x, _, _ in curves]))
    grid = grid[(start <= grid) & (grid <= end)]
    if len(grid) > _MOST_POINTS:
        grid = np.linspace(start, end, _MOST_POINTS)
    values = np.array([np.interp(grid, x, y) for x, y, _ in curves])
    axes.plot(grid, np.median(values, axis=0), marker="." if len(grid) == 1 else "", **pen.line)
    if len(curves) > 1:
        band = {"color": pen.color, "alpha": 0.15, "linewidth": 0, "gid": pen.line["gid"]}
        axes.fill_between(grid, values.min(axis=0), values.max(axis=0), **band)
    for x, y, _ in curves:
        if x[-1] > end:
            tail = np.array([max(end, x[0]), *x[x > end]])
            axes.plot(tail, np.interp(tail, x, y), linewidth=0.5, alpha=0.7, **pen.line)


def _window(trials: Sequence[Trial], field: str, metric: Metric, target: Target | None) -> Window:
    """The values around the target or the best. The untrained model's would flatten the rest."""
    logs = [trial.log.evals for trial in trials]
    values = [getattr(row, field) for log in logs for row in (log[1:] if log[2:] else log)]
    values = [value for value in values if abs(value) < _LARGEST_GAP]
    best = (max if metric.higher_is_better else min)(values, default=0.0)
    anchor = target.value if target else best
    gaps = [metric.shortfall(value, anchor) for value in values]
    behind = [gap for gap in gaps if gap > 0]
    # The anchor sets the scale unless all values are far from it, as they may be from a zero.
    close = [gap for gap in behind if gap < 1e3 * max(1.0, abs(anchor))]
    behind = close or behind or [0.1 * abs(anchor) or 1.0]
    near, far = min([0.0, *gaps]), min(max(behind), 4 * float(np.median(behind)))
    margin = 0.09 * (far - near)
    if metric.higher_is_better:
        return anchor - far - margin, anchor - near + margin
    return anchor + near - margin, anchor + far + margin


def read_logged(workload: Workload) -> tuple[dict[str, dict[str, pd.Series]], list[str]]:
    """The series by name and entry, and a note on each file that can't be read."""
    found: dict[str, dict[str, pd.Series]] = defaultdict(dict)
    notes = []
    for entry, sample in workload.samples[workload.key].items():
        trial = sample.best(sample.result.studies[0])
        try:
            for name, series in _series(trial).items():
                found[name][entry] = series
        except (UsageError, ValueError) as error:  # No result depends on this file.
            notes.append(f"{trial.place.path}/{_FILE} is not shown: {error}")
    return dict(found), notes


def _series(trial: Trial) -> dict[str, pd.Series]:
    if _FILE not in trial.place.file_names:
        return {}
    content = files.read_text(trial.place.folder, _FILE)
    whole_lines = content[: content.rfind("\n") + 1]
    frame = pd.read_csv(io.StringIO(whole_lines), low_memory=False)
    if _STEP not in frame:
        raise ValueError(f"it has no column {_STEP!r}.")
    frame = frame.apply(pd.to_numeric, errors="coerce").astype(float)
    frame = frame.where(frame.abs() < 1e100).dropna(subset=_STEP).set_index(_STEP)
    frame.index = frame.index * trial.batches_per_call
    # An eval's columns are the runner's. AlgoPerf merges the two kinds of row, so go by name.
    prefixes = ("accumulated_", "train/", "validation/", "test/")
    names = [n for n in frame if n not in _RUNNERS_COLUMNS and not n.startswith(prefixes)]
    if "score" in frame:
        own_rows = frame[frame["score"].isna()]
        names += [n for n in frame if n.startswith(prefixes) and own_rows[n].notna().any()]
        frame = frame.copy()
        frame.loc[frame["score"].notna(), [n for n in names if n.startswith(prefixes)]] = np.nan
    return {name: series for name in names if len(series := frame[name].dropna())}


def logged_figure(name: str, by_entry: Mapping[str, pd.Series], pens: Mapping[str, Pen]) -> Figure:
    found = drawing.new_figure(drawing.keys_of({e: pens[e] for e in pens if e in by_entry}))
    axes = found.subplots()
    for entry, series in by_entry.items():
        shown = _thinned(series)
        marker = "." if len(shown) == 1 else ""
        axes.plot(shown.index, shown.to_numpy(), linewidth=0.8, marker=marker, **pens[entry].line)
    axes.set(xlabel="steps", ylabel=drawing.side_label(name), xlim=(0, None))
    drawing.round_ticks(axes.xaxis)
    return found


def _thinned(series: pd.Series) -> pd.Series:
    """Each stretch keeps its least and its most, since a spike is what one looks for."""
    if len(series) <= _MOST_LOGGED_POINTS:
        return series
    values = series.reset_index(drop=True)
    stretches = values.groupby(np.arange(len(values)) * (_MOST_LOGGED_POINTS // 2) // len(values))
    return series.iloc[np.union1d(stretches.idxmin(), stretches.idxmax())]
