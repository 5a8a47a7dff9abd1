"""Which figures a set of runs gets, and the two that sum it up: precision and the profile."""

import dataclasses
import math
import re
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from timetrial.scoring import wording
from timetrial.scoring.findings import Findings, Workload
from timetrial.scoring.paper import curves, drawing, logged, sweeps
from timetrial.scoring.paper.drawing import Drawing, Pen
from timetrial.scoring.scores import MAX_TAU
from timetrial.scoring.verdicts import measures
from timetrial.scoring.verdicts.comparisons import Comparison

_PRECISION = (
    "Each mode's change from its optimizer's highest precision, with its interval. Below zero is "
    "better. An arrow is an interval with no end, and a hollow mark has no interval."
)
_PROFILE = (
    "The performance profile. A score is the area under its curve, and changes with the other "
    "entries present."
)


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
            profile = [drawing.finish(_profile(findings, pens), "profile", _PROFILE)]
    return Figures(pens, workloads, profile)


def _of_workload(workload: Workload, pens: Mapping[str, Pen], taken: set[str]) -> WorkloadFigures:
    def finish(figure: Figure, kind: str, caption: str) -> Drawing:
        name = f"{_file_name(workload.column.name)}_{_file_name(kind)}"
        while name.lower() in taken:  # Some disks ignore case.
            name += "_"
        taken.add(name.lower())
        return drawing.finish(figure, name, caption)

    if not workload.samples[workload.key]:
        return WorkloadFigures([], [], [], [], [])
    has_modes = bool(workload.effects)
    series, notes = logged.read(workload)
    if left_out := list(series)[logged.MOST_FIGURES :]:
        notes.append(f"Logged, but not shown: {', '.join(left_out)}.")
    return WorkloadFigures(
        curves=[
            finish(curves.figure(workload, axis, pens), f"curves_{name}", curves.CAPTION)
            for name, axis in curves.axes_of(workload).items()
        ],
        sweeps=[
            finish(sweeps.figure(workload, name, pens), f"tuning_{name}", sweeps.CAPTION)
            for name in sweeps.tuned_names(workload)
        ],
        precision=[finish(_precision(workload, pens), "precision", _PRECISION)]
        if has_modes
        else [],
        logged=[
            drawing.finish(logged.figure(name, series[name], pens), "", logged.CAPTION)
            for name in list(series)[: logged.MOST_FIGURES]
        ],
        notes=notes,
    )


def _file_name(name: str) -> str:
    """What any disk, and LaTeX's \\includegraphics, can take."""
    return re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:60] or "workload"


def _precision(workload: Workload, pens: Mapping[str, Pen]) -> Figure:
    effects = workload.effects
    keys = [k for k in ("steps", "loss", measures.PACE) if any(k in e.changes for e in effects)]
    names = list(dict.fromkeys(one.optimizer.name for one in effects))
    legend = drawing.crossed_keys([pens[one.entry.name] for one in effects], with_dots=True)
    figure = drawing.new_figure(legend, 0.2 + 1.1 * len(keys))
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
    axes.plot([place, place], ends, **pen.line)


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
