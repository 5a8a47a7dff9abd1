"""Which figures a set of runs gets, and those of tuning, precision and the profile."""

import dataclasses
import math
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator, PercentFormatter

from timetrial.scoring import files, trial_facts, wording
from timetrial.scoring.findings import Findings, Workload
from timetrial.scoring.paper import curves, drawing
from timetrial.scoring.paper.drawing import Drawing, Pen
from timetrial.scoring.scores import MAX_TAU
from timetrial.scoring.verdicts import measures
from timetrial.scoring.verdicts.comparisons import Comparison
from timetrial.scoring.verdicts.precision import Effect

PRECISION_CAPTION = (
    "Each mode's change from its optimizer's highest precision, with its interval. Below zero is "
    "better. An arrow is an interval with no end, and a hollow mark has no interval."
)
_PROFILE = (
    "The performance profile. A score is the area under its curve, and changes with the other "
    "entries present."
)
_TUNING = (
    "A dot for each trial. A line joins points that differ in nothing else. A cross above the plot "
    "is a trial with no figure: it missed, diverged or was cut short."
)

_ABOVE_THE_PLOT = 1.04


@dataclasses.dataclass(frozen=True)
class WorkloadFigures:
    curves: list[Drawing]
    sweeps: list[Drawing]
    precision: list[Drawing]
    logged: list[Drawing]
    notes: list[str]


@dataclasses.dataclass(frozen=True)
class Figures:
    pens: dict[str, Pen]
    workloads: list[WorkloadFigures]
    profile: list[Drawing]

    @property
    def pdfs(self) -> dict[str, bytes]:
        own = [d for one in self.workloads for d in (*one.curves, *one.sweeps, *one.precision)]
        return {f"{one.name}.pdf": one.pdf for one in (*own, *self.profile)}


def draw(findings: Findings) -> Figures:
    pens = drawing.pens_of(findings.optimizers)
    taken: set[str] = set()
    with drawing.theme():
        workloads = [_of_workload(workload, pens, taken) for workload in findings.workloads]
        profile = []
        if len(findings.board.timed.columns) > 1 and findings.profiles:
            profile = [drawing.render(_profile(findings, pens), "profile", _PROFILE)]
    return Figures(pens, workloads, profile)


def _of_workload(workload: Workload, pens: Mapping[str, Pen], taken: set[str]) -> WorkloadFigures:
    def render(figure: Figure, kind: str, caption: str) -> Drawing:
        return drawing.render(figure, file_name(taken, workload.column.name, kind), caption)

    drawn = WorkloadFigures([], [], [], [], [])
    if not workload.samples[workload.key]:
        return drawn
    for name, axis in curves.axes_of(workload).items():
        figure = curves.validation_figure(workload, axis, pens)
        drawn.curves.append(render(figure, f"curves_{name}", curves.VALIDATION_CAPTION))
    for name in _tuned_names(workload):
        drawn.sweeps.append(render(_tuning(workload, name, pens), f"tuning_{name}", _TUNING))
    if workload.effects:
        figure = precision_figure(workload.effects, pens)
        drawn.precision.append(render(figure, "precision", PRECISION_CAPTION))
    series, notes = curves.read_logged(workload)
    for name in list(series)[: curves.MOST_LOGGED_FIGURES]:
        figure = curves.logged_figure(name, series[name], pens)
        drawn.logged.append(drawing.render(figure, "", curves.LOGGED_CAPTION))
    if left_out := list(series)[curves.MOST_LOGGED_FIGURES :]:
        notes.append(f"Logged, but not shown: {', '.join(left_out)}.")
    return dataclasses.replace(drawn, notes=notes)


def file_name(taken: set[str], *parts: str) -> str:
    """A new one that any disk, and LaTeX's \\includegraphics, can take. It joins `taken`."""
    plain = (re.sub(r"[^A-Za-z0-9]+", "_", part).strip("_")[:60] for part in parts)
    name = "_".join(part or "workload" for part in plain)
    while name.lower() in taken:  # Some disks ignore case.
        name += "_"
    taken.add(name.lower())
    return name


def precision_figure(effects: Sequence[Effect], pens: Mapping[str, Pen]) -> Figure:
    keys = [k for k in ("steps", "loss", measures.PACE) if any(k in e.changes for e in effects)]
    names = list(dict.fromkeys(one.optimizer.name for one in effects))
    legend = drawing.crossed_keys([pens[one.entry.name] for one in effects], with_dots=True)
    modes = [one.mode.removeprefix(f"{one.reference.fact('precision')} + ") for one in effects]
    height = 0.25 + 1.1 * len(keys) + 0.055 * max(map(len, modes))
    figure = drawing.new_figure(legend[: len(names)], height)
    places = [i + 0.8 * names.index(one.optimizer.name) for i, one in enumerate(effects)]
    for axes, key in zip(figure.subplots(len(keys), squeeze=False)[:, 0], keys, strict=True):
        shown = [(x, e) for x, e in zip(places, effects, strict=True) if key in e.changes]
        axes.axhline(0, color=drawing.INK, linewidth=0.6)
        _limit(axes, [one.changes[key] for _, one in shown])
        for place, one in shown:
            _change(axes, place, one.changes[key], pens[one.entry.name])
        found = {one.changes[key].measure for _, one in shown}
        measure = next(iter(found))
        label = measure.label.split(", where")[0] if len(found) == 1 else measure.name
        axes.set_title(label, loc="left", fontsize=7.5, pad=3)
        axes.set(xticks=[], xlim=(-0.7, places[-1] + 0.7))
        axes.set_ylabel("change (%)" if measure.is_ratio else "change")
        axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axes.spines.bottom.set_visible(False)
    figure.axes[-1].set_xticks(places, modes, rotation=90, fontsize=min(7, 170 / len(places)))
    figure.axes[-1].tick_params(axis="x", length=0)
    figure.axes[-1].grid(False, axis="x")
    figure.align_ylabels()
    return figure


def _limit(axes: Axes, changes: list[Comparison]) -> None:
    ends = [(c, end) for c in changes if not c.doubt for end in (c.interval.low, c.interval.high)]
    ends += [(one, one.effect) for one in changes]
    values = [0, *(wording.shown(one, end) for one, end in ends if abs(end) < 1e100)]
    margin = 0.12 * (max(values) - min(values)) or 1.0
    axes.set_ylim(min(values) - margin, max(values) + margin)


def _change(axes: Axes, place: float, found: Comparison, pen: Pen) -> None:
    if math.isfinite(found.effect):
        fill = "white" if found.doubt else pen.color
        axes.plot(place, wording.shown(found, found.effect), markerfacecolor=fill, **pen.dots)
    if found.doubt:
        return
    ends = []
    for end in (found.interval.low, found.interval.high):
        ends.append(wording.shown(found, end) if math.isfinite(end) else axes.get_ylim()[end > 0])
        if math.isinf(end):  # The markers 6 and 7 are carets, up and down.
            axes.plot(
                place, ends[-1], marker=6 if end > 0 else 7, markersize=4, clip_on=False, **pen.line
            )
    solid: dict[str, Any] = pen.line | {"dashes": ()}  # A gap would hide an end.
    axes.plot([place, place], ends, **solid)


def _profile(findings: Findings, pens: Mapping[str, Pen]) -> Figure:
    standard = {entry.name: entry.is_standard for entry in findings.ranked if not entry.is_emulated}
    figure = drawing.new_figure(drawing.keys_of(drawing.marked(pens, standard)))
    axes = figure.subplots()
    for name, one in findings.profiles.items():
        taus = np.array([1, *sorted(r for r in one.ratios if r < MAX_TAU), MAX_TAU])
        axes.plot(taus, one.share_within(taus), drawstyle="steps-post", **pens[name].line)
    axes.set(xlim=(1, MAX_TAU), xlabel="time allowed, as a multiple of the fastest entry's")
    axes.set(ylim=(-0.03, 1.03), ylabel="workloads reached")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _tuned_names(workload: Workload) -> list[str]:
    """The hyperparameters that vary among one plug-in's trials."""
    values: dict[tuple[str, str], set[str]] = {}
    for sample in workload.samples[workload.key].values():
        for trial in sample.by_trial:
            plugin = trial.facts.get("plug-in", trial.place.submission)
            for name, value in trial.hyperparameters.items():
                values.setdefault((name, plugin), set()).add(trial_facts.spelled(value))
    return sorted({name for (name, _), found in values.items() if len(found) > 1})


def _tuning(workload: Workload, name: str, pens: Mapping[str, Pen]) -> Figure:
    """Every trial's result against one hyperparameter."""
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
    names = sorted({trial_facts.spelled(setting) for setting in settings})
    for entry, found in points.items():
        x = np.array([s if is_number else names.index(trial_facts.spelled(s)) for s, _ in found])
        y = np.array([value for _, value in found])
        has_value = np.isfinite(y)
        axes.plot(x[has_value], y[has_value], alpha=0.75, **pens[entry].dots)
        if is_number:
            for curve in _curves_along(name, samples[entry]):
                axes.plot(*curve, linewidth=0.7, alpha=0.75, **pens[entry].line)
        if len(missed := x[~has_value]):
            heights = np.full(len(missed), _ABOVE_THE_PLOT)
            (line,) = axes.plot(missed, heights, transform=axes.get_xaxis_transform())
            line.update(pens[entry].line | cross | {"clip_on": False})
    if is_number:
        number_axis(axes, sorted(set(settings)))
    else:
        axes.set_xticks(range(len(names)), [drawing.drawable(each)[:20] for each in names])
        axes.set_xlim(-0.5, len(names) - 0.5)
    label = workload.label(workload.key).split(", where")[0]
    is_timed = any(samples[entry].measure.depends_on_clock for entry in points)
    label += workload.clock_remarks * is_timed
    axes.set(xlabel=drawing.drawable(name)[:55], ylabel=drawing.side_label(label))
    drawing.round_ticks(axes.yaxis)
    return result


def _curves_along(name: str, sample: measures.Sample) -> Iterator[tuple[list[float], list[float]]]:
    """One for each set of points that differ only in this hyperparameter, through their medians."""
    lines: dict[str, dict[float, list[float]]] = {}
    for trial, reading in sample.by_trial.items():
        if name in (others := dict(trial.hyperparameters)):
            x = others.pop(name)
            lines.setdefault(trial_facts.spelled(others), {}).setdefault(x, []).append(
                reading.value
            )
    for line in (line for line in lines.values() if len(line) > 1):
        yield sorted(line), [statistics.median(line[x]) for x in sorted(line)]


def number_axis(axes: Axes, settings: list[float]) -> None:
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
