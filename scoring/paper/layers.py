"""The diagnostics in a report: what each optimizer costs, and the size of each layer's numbers."""

import math
import re
from collections.abc import Mapping, Sequence

import pandas as pd
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from timetrial.scoring import text
from timetrial.scoring.diagnostics import QUANTITIES, Diagnostics
from timetrial.scoring.paper import drawing
from timetrial.scoring.paper.drawing import Drawing, Pen
from timetrial.scoring.paper.figures import file_name
from timetrial.scoring.paper.formats import Table
from timetrial.scoring.trials import Trial

_LABELS = {
    "weight_rms": "weights, RMS",
    "gradient_rms": "gradient, RMS",
    "update_rms": "update, RMS",
    "underflow": "share of the values that underflow",
    "clipped": "share of the values that are clipped",
}
_CAPTION = (
    "Each layer's median over the measured steps of the trials that didn't diverge. A star in a "
    "name joins the numbered layers, and a value of zero has no mark. The last figure has the "
    "median over the layers."
)
_COSTS = (
    "Medians over the trials. The share is the optimizer's part of a step's time. The state is "
    "what the plug-in keeps between steps, on one device."
)
_MOST_ROWS, _LONGEST_NAME = 40, 36


def costs(title: str, trials: Mapping[str, Sequence[Trial]]) -> list[Table]:
    """`trials` are by the label of their entry."""
    rows = []
    for label, own in trials.items():
        frame = pd.DataFrame([trial.diagnostics.columns() for trial in own])
        if own and frame["optimizer_state_bytes"].notna().any():
            share, size = (
                frame[c].dropna().median() for c in ("optimizer_share", "optimizer_state_bytes")
            )
            count = next((t.record.parameters for t in own if t.record), None) or math.nan
            rows.append((label, _percent(share), text.size(size), text.number(size / count)))
    header = ("Optimizer", "Share of a step", "State", "Bytes for each parameter")
    return [Table(f"{title}: the optimizer's cost", header, rows, [_COSTS])] if rows else []


def in_brief(found: Diagnostics) -> str:
    """Of one trial."""
    parts = []
    if math.isfinite(found.optimizer_share):
        parts.append(f"optimizer {_percent(found.optimizer_share)} of a step")
    if math.isfinite(found.optimizer_state_bytes):
        parts.append(f"state {text.size(found.optimizer_state_bytes)}")
    for place, name in enumerate(("weights", "gradient", "update", "underflow", "clipping"), 2):
        if known := [row for row in found.rows if 0 < row[place] < math.inf]:
            row = max(known, key=lambda row: row[place])
            parts.append(f"largest {name} {row[place]:.3g} ({row[1]}, step {row[0]:,.0f})")
    return text.printable(" ".join(filter(None, (found.remark, "; ".join(parts)))))


def figures(
    name: str, trials: Mapping[str, Sequence[Trial]], pens: Mapping[str, Pen], taken: set[str]
) -> list[Drawing]:
    """`trials` and `pens` are by the label of their entry."""
    parts = [
        trial.diagnostics.layers().assign(entry=label)
        for label, own in trials.items()
        for trial in own
        if trial.diagnostics.rows and not trial.diverged
    ]
    if not parts:
        return []
    frame = pd.concat(parts, ignore_index=True)
    frame[[*QUANTITIES]] = frame[[*QUANTITIES]].where(frame[[*QUANTITIES]] > 0)  # For log axes.
    frame["relative"] = frame["update_rms"] / frame["weight_rms"]
    names = {layer: re.sub(r"\d+", "*", layer) for layer in frame["layer"].unique()}
    if len(names) > _MOST_ROWS // 2:
        frame["layer"] = frame["layer"].map(names)
    shown = {label: pens[label] for label in frame["entry"].unique()}
    with drawing.theme():
        drawn = {
            key: _by_layer(frame, key, shown) for key in QUANTITIES if frame[key].notna().any()
        }
        if frame["relative"].notna().any():
            drawn["relative_update"] = _over_steps(frame, shown)
        for figure in drawn.values():
            figure.suptitle(drawing.title(name), fontsize=7.5)
        return [
            drawing.render(figure, file_name(taken, f"layers_{key}", name), _CAPTION)
            for key, figure in drawn.items()
        ]


def _by_layer(frame: pd.DataFrame, key: str, pens: Mapping[str, Pen]) -> Figure:
    medians = frame.groupby(["layer", "entry"], sort=False)[key].median().unstack(sort=False)
    largest = medians.max(axis=1).nlargest(_MOST_ROWS).index
    is_cut, medians = len(medians) > _MOST_ROWS, medians[medians.index.isin(largest)]
    figure = drawing.new_figure(drawing.keys_of(pens, True), 0.8 + 0.105 * len(medians))
    axes = figure.subplots()
    for label, values in medians.items():
        axes.plot(values.to_numpy(), range(len(values)), alpha=0.8, **pens[str(label)].dots)
    names = [drawing.drawable(layer) for layer in medians.index]
    ends = [n if len(n) <= _LONGEST_NAME else f"…{n[1 - _LONGEST_NAME :]}" for n in names]
    axes.set_yticks(range(len(ends)), ends, fontsize=5.5)
    axes.set(xscale="log", xlabel=_LABELS[key], ylim=(len(ends) - 0.5, -0.5))
    axes.set_ylabel(f"the {_MOST_ROWS} layers with the most" if is_cut else "layer")
    _log_ticks(axes.xaxis)
    return figure


def _over_steps(frame: pd.DataFrame, pens: Mapping[str, Pen]) -> Figure:
    figure = drawing.new_figure(drawing.keys_of(pens))
    axes = figure.subplots()
    for label, own in frame.groupby("entry", sort=False):
        series = own.groupby("step")["relative"].median()
        axes.plot(series.index, series.to_numpy(), marker=".", **pens[str(label)].line)
    axes.set(xlabel="steps", ylabel="update / weights", yscale="log", xlim=(0, None))
    drawing.round_ticks(axes.xaxis)
    _log_ticks(axes.yaxis)
    return figure


def _log_ticks(axis: Axis) -> None:
    """The usual labels are mathtext, which the theme turns off."""
    low, high = sorted(axis.get_view_interval())
    axis.set_major_locator(LogLocator(subs=(1,) if high > 30 * low else (1, 3), numticks=4))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}"))


def _percent(share: float) -> str:
    return f"{share:.0%}" if math.isfinite(share) else "-"
