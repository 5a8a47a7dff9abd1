"""Every trial's figure against one hyperparameter."""

import math
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from timetrial.scoring import files, trial_facts
from timetrial.scoring.findings import Workload
from timetrial.scoring.paper import drawing
from timetrial.scoring.paper.drawing import Pen

CAPTION = (
    "A dot for each trial, whatever its other hyperparameters. A cross above the plot is a trial "
    "with no figure: it missed, diverged or was cut short."
)

_ABOVE_THE_PLOT = 1.04


def tuned_names(workload: Workload) -> list[str]:
    """The hyperparameters that vary among one plug-in's trials."""
    values: dict[tuple[str, str], set[str]] = {}
    for sample in workload.samples[workload.key].values():
        for trial in sample.by_trial:
            plugin = trial.facts.get("plug-in", trial.place.submission)
            for name, value in trial.hyperparameters.items():
                values.setdefault((name, plugin), set()).add(trial_facts.spelled(value))
    return sorted({name for (name, _), found in values.items() if len(found) > 1})


def figure(workload: Workload, name: str, pens: Mapping[str, Pen]) -> Figure:
    samples = workload.samples[workload.key]
    points = {
        entry: [
            (trial.hyperparameters[name], reading.value)
            for trial, reading in samples[entry].by_trial.items()
            if name in trial.hyperparameters
        ]
        for entry in pens
        if entry in samples
    }
    points = {entry: found for entry, found in points.items() if found}
    settings = [setting for found in points.values() for setting, _ in found]
    keys = drawing.keys_of(drawing.marked(pens, {e: samples[e].is_standard for e in points}), True)
    cross = {"marker": "x", "markersize": 3.5, "markeredgewidth": 0.8, "linewidth": 0}
    if any(math.isinf(value) for found in points.values() for _, value in found):
        keys.append(("no figure", cross | {"color": drawing.INK}))
    result = drawing.new_figure(keys)
    axes = result.subplots()
    is_number = all(map(files.is_number, settings))
    words = sorted({trial_facts.spelled(setting) for setting in settings})
    for entry, found in points.items():
        x = np.array([s if is_number else words.index(trial_facts.spelled(s)) for s, _ in found])
        y = np.array([value for _, value in found])
        has_figure = np.isfinite(y)
        axes.plot(x[has_figure], y[has_figure], alpha=0.75, **pens[entry].dots)
        if len(missed := x[~has_figure]):
            heights = np.full(len(missed), _ABOVE_THE_PLOT)
            (line,) = axes.plot(missed, heights, transform=axes.get_xaxis_transform())
            line.update(pens[entry].line | cross | {"clip_on": False})
    if is_number:
        _number_axis(axes, sorted(set(settings)))
    else:
        axes.set_xticks(range(len(words)), [drawing.drawable(word)[:20] for word in words])
        axes.set_xlim(-0.5, len(words) - 0.5)
    label = workload.label(workload.key).split(", where")[0]
    is_timed = any(samples[entry].measure.depends_on_clock for entry in points)
    label += workload.clock_remarks * is_timed
    axes.set(xlabel=drawing.drawable(name)[:55], ylabel=drawing.side_label(label))
    drawing.round_ticks(axes.yaxis)
    return result


def _number_axis(axes: Axes, settings: list[float]) -> None:
    low, high = settings[0], settings[-1]
    is_lopsided = np.median(settings) < (low + high) / 3
    if low <= 0 or high < 8 * low or not (is_lopsided or high > 300 * low):
        drawing.round_ticks(axes.xaxis)
        return
    axes.set_xscale("log")
    if len(settings) <= 5 and min(np.diff(np.log(settings))) > math.log(high / low) / 7:
        axes.set_xticks(settings)
    else:
        axes.xaxis.set_major_locator(
            LogLocator(subs=(1, 3) if high < 300 * low else (1,), numticks=6)
        )
    axes.xaxis.set_minor_locator(NullLocator())
    # The usual labels are mathtext, which the theme turns off.
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.4g}"))
