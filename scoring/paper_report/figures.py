"""A paper's figures: how results scale, how they depend on the target, and how tuning went."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import (
    EngFormatter,
    FixedLocator,
    FuncFormatter,
    LogLocator,
    MaxNLocator,
    NullLocator,
)

from timetrial.scoring import studies
from timetrial.scoring.paper import curves, drawing
from timetrial.scoring.paper.drawing import Drawing, Key, Pen
from timetrial.scoring.paper.figures import file_name
from timetrial.scoring.paper_report import tables
from timetrial.scoring.paper_report.inputs import Tuned, described
from timetrial.scoring.paper_report.results import Results, Row, is_budget, is_model
from timetrial.scoring.trials import Trial
from timetrial.scoring.verdicts.measures import AXES

_MARKERS = "osD^vP*Xph"
_RATES = ("learning_rate", "lr")
_TARGETS = 40


@dataclasses.dataclass(frozen=True)
class Dot:
    x: float
    y: float
    low: float = math.nan
    high: float = math.nan
    is_hollow: bool = False


@dataclasses.dataclass(frozen=True)
class Plot:
    """Lines through dots. `name` says which settings it shows."""

    name: str
    xlabel: str
    ylabel: str
    lines: list[tuple[dict[str, Any], list[Dot]]]
    keys: list[Key]
    #: Such as "x" or "xy".
    log_axes: str = "x"
    is_speedup: bool = False


def pens_of(results: Results) -> dict[str, Pen]:
    """By name. A colour goes with the optimizer's name, whatever its label."""
    optimizers = results.given.optimizers
    colors = drawing.colors_of(each.name for each in optimizers)
    return {o.name: Pen(n, colors[o.name], o.label, "fp32") for n, o in enumerate(optimizers)}


def draw(results: Results) -> dict[str, list[Drawing]]:
    """By their kind, which starts each one's file name."""
    pens, taken = pens_of(results), set[str]()
    drawn: dict[str, list[Drawing]] = {kind: [] for kind in ("curves", *_KINDS)}

    def add(kind: str, name: str, figure: Figure, caption: str) -> None:
        figure.axes[0].set_title(drawing.title(name), loc="left", fontsize=7.5)
        drawn[kind].append(drawing.render(figure, file_name(taken, kind, name), caption))

    with drawing.theme():
        for setting, scored in results.scored.items():
            if samples := scored.samples[scored.key]:
                owners = {s.result.trials[0].place.submission: s for s in samples.values()}
                named = {pens[name].optimizer: sample for name, sample in owners.items()}
                scored = dataclasses.replace(scored, samples=scored.samples | {scored.key: named})
                by_label = {pen.optimizer: pen for pen in pens.values()}
                axis = AXES.get(scored.key, "tokens")
                add(
                    "curves",
                    setting.name,
                    curves.validation_figure(scored, axis, by_label),
                    _CURVES,
                )
        for kind, (plots, caption) in _KINDS.items():
            for plot in plots(results, pens):
                if sum(math.isfinite(dot.y) for _, dots in plot.lines for dot in dots) > 1:
                    add(kind, plot.name, _figure(plot), caption)
    return drawn


def _figure(plot: Plot) -> Figure:
    figure = drawing.new_figure(plot.keys, 2.2)
    axes = figure.subplots()
    axes.set(xlabel=drawing.drawable(plot.xlabel), ylabel=drawing.side_label(plot.ylabel))
    axes.set(**{f"{axis}scale": "log" for axis in plot.log_axes})
    if plot.is_speedup:
        axes.axhline(1, color=drawing.INK, linewidth=0.6)
    lines = [
        (s, sorted((d for d in dots if math.isfinite(d.x + d.y)), key=lambda d: d.x))
        for s, dots in plot.lines
    ]
    for style, dots in lines:
        axes.plot([dot.x for dot in dots], [dot.y for dot in dots], **style)
        for dot in (dot for dot in dots if dot.is_hollow):
            axes.plot(dot.x, dot.y, **style, markerfacecolor="white", zorder=3)
    bars = [(style, dot) for style, dots in lines for dot in dots if dot.low <= dot.high]
    for _, dot in bars:  # An end that is far away, or open, runs off the plot.
        ends = (end for end in (dot.low, dot.high) if abs(end - dot.y) < 2 * abs(dot.y))
        axes.update_datalim(
            [(dot.x, end) for end in ends if end > 0 or "y" not in plot.log_axes]
            or [(dot.x, dot.y)]
        )
    axes.autoscale_view()
    low, high = axes.set_ylim(axes.get_ylim())
    for style, dot in bars:
        axes.vlines(dot.x, max(dot.low, low), min(dot.high, high), style["color"], linewidth=0.7)
    _ticks(axes.xaxis, [dot.x for _, dots in lines for dot in dots])
    _ticks(axes.yaxis, [])
    return figure


def _ticks(axis: Axis, values: Sequence[float]) -> None:
    """The usual labels of a log axis are mathtext, which the theme turns off."""
    low, high = axis.get_view_interval()
    if axis.get_scale() != "log":
        drawing.round_ticks(axis)
        if values and all(type(value) is int for value in values):
            axis.set_major_locator(MaxNLocator(6, integer=True))
        return
    span = high / low
    steps = (1,) if span > 500 else (1, 3) if span > 30 else (1, 2, 5)
    axis.set_major_locator(LogLocator(subs=steps) if span > 4 else MaxNLocator(4))
    if (
        1 < len(places := sorted(set(values))) <= 5
        and min(np.diff(np.log(places))) > math.log(span) / 7
    ):
        axis.set_major_locator(FixedLocator(places))
    axis.set_minor_locator(NullLocator())
    plain, large = FuncFormatter(lambda value, _: f"{value:.4g}"), EngFormatter(sep="")
    short = FuncFormatter(lambda value, _: large(float(f"{value:.3g}")))
    axis.set_major_formatter(short if high >= 1e4 else plain)


def _style(pen: Pen, marker: str = "o") -> dict[str, Any]:
    return pen.line | {"marker": marker, "markersize": 3.2}


def _by_optimizer(
    rows: Sequence[Row], pens: dict[str, Pen], dots: Callable[[Row], list[Dot]], marker: str = "o"
) -> tuple[list[tuple[dict[str, Any], list[Dot]]], list[Key]]:
    """The lines and the keys of a plot with a line for each optimizer."""
    groups = studies.grouped(rows, lambda row: row.tuned.name)
    found = {name: [dot for row in own for dot in dots(row)] for name, own in groups.items()}
    lines = {name: (_style(pens[name], marker), own) for name, own in found.items() if own}
    return list(lines.values()), [(pens[name].optimizer, lines[name][0]) for name in lines]


def _model(row: Row) -> str:
    return described("", {k: v for k, v in row.setting.varied.items() if is_model(k)})


def _speedup_against_size(results: Results, pens: dict[str, Pen]) -> Iterator[Plot]:
    def dots(row: Row) -> list[Dot]:
        if row.fitted:
            ratio, interval, is_hollow = (
                row.fitted.ratio,
                row.fitted.interval,
                bool(tables.cautions(row)),
            )
        elif (found := row.comparison) and found.measure.is_ratio:
            ratio, is_hollow = found.speedup, bool(found.doubt)
            interval = None if found.doubt else found.speedup_interval
        else:
            return []
        ends = (interval.low, interval.high) if interval else (math.nan, math.nan)
        return [Dot(row.parameters, ratio, *ends, is_hollow)]

    label = f"speedup over {results.given.optimizers[0].label}"
    for name, rows in results.groups(is_model).items():
        if len({row.parameters for row in rows if row.sample}) > 1:
            yield Plot(name, "parameters", label, *_by_optimizer(rows, pens, dots), is_speedup=True)


def _loss_against_compute(results: Results, pens: dict[str, Pen]) -> Iterator[Plot]:
    def dots(row: Row) -> list[Dot]:
        return [Dot(row.flops, row.sample.median)] if row.sample else []

    groups = results.groups(lambda key: is_model(key) or is_budget(key))
    for name, rows in groups.items() if results.given.metric == "loss" else ():
        models = studies.grouped(rows, _model)
        if len(settings := {row.setting for row in rows}) < 2:
            continue
        lines, keys = _by_optimizer(rows, pens, dots)
        if 1 < len(models) < len(settings):
            lines, keys = [], [(label, style | {"marker": ""}) for label, style in keys]
            for (model, own), marker in zip(models.items(), itertools.cycle(_MARKERS)):
                lines += _by_optimizer(own, pens, dots, marker)[0]
                keys.append(
                    (
                        model,
                        {"color": drawing.INK, "marker": marker, "markersize": 3.2, "linewidth": 0},
                    )
                )
        yield Plot(name, "training FLOPs", "final validation loss", lines, keys)


def _steps_against_batch_size(results: Results, pens: dict[str, Pen]) -> Iterator[Plot]:
    def dots(row: Row) -> list[Dot]:
        if not row.steps:
            return []
        values = row.steps.studies[:, 0]
        return [Dot(row.setting.varied["batch_size"], row.steps.median, values.min(), values.max())]

    for name, rows in results.groups(lambda key: key == "batch_size").items():
        if len({row.setting for row in rows}) > 1:
            lines, keys = _by_optimizer(rows, pens, dots)
            yield Plot(name, "batch size", "steps to the target", lines, keys, log_axes="xy")


def _speedup_against_target(results: Results, pens: dict[str, Pen]) -> Iterator[Plot]:
    metric, label = results.given.metric, results.given.optimizers[0].label
    field, axis = "loss" if metric == "loss" else "value", AXES.get(metric, "tokens")
    for name, rows in results.groups(lambda key: False).items():
        rows = [row for row in rows if any(len(trial.log.evals) > 2 for trial in row.trials)]
        if len(rows) < 2 or not rows[0].is_baseline:
            continue
        own = rows[0].trials[0].metric
        sign = -1 if field == "value" and own.higher_is_better else 1
        runs = {row: [_best_so_far(t, axis, field, sign) for t in row.trials] for row in rows}
        # From where every optimizer gets to, to where none has been by its second eval.
        hardest = max(np.median([y[-1] for _, y in each]) for each in runs.values())
        easiest = min(np.median([y[:2][-1] for _, y in each]) for each in runs.values())
        if not hardest < easiest < math.inf:
            continue
        targets = np.linspace(hardest, easiest, _TARGETS)
        costs = {
            row: np.median([_crossings(*run, targets) for run in runs[row]], 0) for row in rows
        }
        found = {row: [*map(Dot, sign * targets, costs[rows[0]] / costs[row])] for row in rows[1:]}
        lines, keys = _by_optimizer(rows[1:], pens, found.__getitem__, marker="")
        xlabel = f"target validation {'loss' if field == 'loss' else own.name}"
        yield Plot(name, xlabel, f"speedup over {label}", lines, keys, "", is_speedup=True)


def _best_so_far(trial: Trial, axis: str, field: str, sign: int) -> tuple[np.ndarray, np.ndarray]:
    rows = [(getattr(row, axis), sign * getattr(row, field)) for row in trial.log.evals]
    x, y = np.array(rows or [(0, math.inf)]).T
    return x, np.minimum.accumulate(np.where(np.isfinite(y), y, math.inf))


def _crossings(x: np.ndarray, y: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Where a curve that never rises first meets each target, or infinity."""
    after = np.searchsorted(-y, -targets).clip(max=len(y) - 1)
    before = (after - 1).clip(0)
    with np.errstate(all="ignore"):
        share = np.nan_to_num((y[before] - targets) / (y[before] - y[after]), nan=1).clip(0, 1)
    return np.where(y[after] <= targets, x[before] + share * (x[after] - x[before]), math.inf)


def _against_learning_rate(results: Results, pens: dict[str, Pen]) -> Iterator[Plot]:
    for shared, group in results.groups(is_model).items():
        for name, rows in studies.grouped(group, lambda row: row.tuned.name).items():
            if not (rate := next((key for key in _RATES if key in rows[0].tuned.space), None)):
                continue
            shades = colormaps["viridis"](np.linspace(0.8, 0, len(rows)))
            lines, keys = [], []
            for row, shade, marker in zip(rows, shades, itertools.cycle(_MARKERS), strict=False):
                color = tuple(shade) if len(rows) > 1 else pens[name].color
                style = {"color": color, "marker": marker, "markersize": 3.2}
                lines.append((style, _along(row.tuned, rate)))
                keys.append((_model(row) or row.tuned.label, style))
            title, ylabel = f"{rows[0].tuned.label} on {shared}", tables.measure_name(results, rows)
            yield Plot(title, "learning rate", ylabel, lines, keys)


def _along(tuned: Tuned, name: str) -> list[Dot]:
    """The best trial at each value of one hyperparameter."""
    values = studies.grouped(tuned.tried, lambda trial: trial.point[name])
    numbers = (x for x in values if type(x) in (int, float) and x > 0)
    return [Dot(x, min(trial.value for trial in values[x])) for x in numbers]


def _best_against_trials(results: Results, pens: dict[str, Pen]) -> Iterator[Plot]:
    def dots(row: Row) -> list[Dot]:
        bests = itertools.accumulate((trial.value for trial in row.tuned.tried), min)
        return [Dot(count, best) for count, best in enumerate(bests, 1)]

    for name, rows in results.groups(lambda key: False).items():
        lines, keys = _by_optimizer(rows, pens, dots, marker=".")
        lines = [(style | {"drawstyle": "steps-post"}, own) for style, own in lines]
        ylabel = f"best {tables.measure_name(results, rows)}"
        yield Plot(name, "tuning trials", ylabel, lines, keys, log_axes="")


_CURVES = "The median over the seeds, with a band from the least to the most. The start is cropped."
_KINDS = {
    "speedup_size": (
        _speedup_against_size,
        "The speedup against the model's size, with its interval, which may run off the plot. A "
        "hollow mark has a caution in the table.",
    ),
    "loss_compute": (
        _loss_against_compute,
        "The median final loss against the FLOPs of the forward and backward passes. The "
        "optimizer's own work is not counted.",
    ),
    "steps_batch": (
        _steps_against_batch_size,
        "The median steps to the target, with the range of the seeds. A miss has no mark.",
    ),
    "speedup_target": (
        _speedup_against_target,
        "The speedup that each target would give, from the medians of the training curves. The "
        "schedules were not tuned for the easier targets, so only the hardest is a result.",
    ),
    "learning_rate": (
        _against_learning_rate,
        "The best tuning trial at each learning rate, on one seed. A trial without a result has no "
        "mark.",
    ),
    "tuning_trials": (_best_against_trials, "The best result so far, on the one tuning seed."),
}
