"""The report's figures, as SVG.

The legends are HTML beside the figures, so an entry's name is never read as mathtext, and may be in
any script. The only name drawn here is the metric's, which is an identifier.
"""

import dataclasses
import io
import math
from collections.abc import Sequence

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from timetrial.scoring.results import Result
from timetrial.scoring.scores import MAX_TAU, Profile
from timetrial.scoring.targets import Target
from timetrial.scoring.trials import Trial

Window = tuple[float, float]

_COLORS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"),
    *("#56b4e9", "#6f42c1", "#8c564b", "#6b7280"),
)
_DASHES = ((), (4, 1.5), (1, 1.2), (5, 1.2, 1, 1.2))
_THEME = {
    "svg.fonttype": "none",
    "svg.hashsalt": "timetrial",
    "font.size": 9,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.edgecolor": "#9ca3af",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#eceef1",
}
# A diverging run's values would overflow the renderer's coordinates.
_LARGEST_GAP = 1e100


@dataclasses.dataclass(frozen=True)
class Pen:
    """How one entry is drawn, in every figure and legend."""

    index: int

    @property
    def color(self) -> str:
        return _COLORS[self.index % len(_COLORS)]

    @property
    def dashes(self) -> tuple[float, ...]:
        return _DASHES[self.index // len(_COLORS) % len(_DASHES)]


def curves(results: Sequence[tuple[Pen, Result]], unit: str) -> str:
    """Validation curves against time, and against the `unit` (steps, if a log doesn't count it)."""
    trials = [trial for _, result in results for trial in result.trials]
    target = trials[0].target
    has_tokens = all(result.has_tokens for _, result in results)
    labels = {"time_sec": "training time (s)", "tokens": f"training {unit}", "step": "steps"}
    window = _window(trials, target)
    with matplotlib.style.context(["default", _THEME]):
        figure = Figure(figsize=(11, 3.5), layout="constrained")
        fields = ("time_sec", "tokens" if has_tokens else "step")
        for axes, field in zip(figure.subplots(1, 2), fields, strict=True):
            for pen, result in results:
                _draw_result(axes, field, pen, result, window)
            axes.axhline(target.value, color="#111827", linewidth=0.9, dashes=(5, 3))
            axes.annotate(
                f"target {target.value:g}",
                (0.01, target.value),
                xycoords=("axes fraction", "data"),
                xytext=(0, 5 if target.metric.higher_is_better else -11),
                textcoords="offset points",
            )
            axes.set(xlabel=labels[field], xlim=(0, None), ylim=window)
            axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
            axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
            if axes.get_xlim()[1] >= 1e4:
                axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        name = target.metric.name  # The font may lack another script's letters.
        figure.axes[0].set_ylabel(f"validation {name if name.isascii() else 'metric'}")
        return _svg(figure)


def profile(profiles: Sequence[tuple[Pen, Profile]]) -> str:
    with matplotlib.style.context(["default", _THEME]):
        figure = Figure(figsize=(11, 3.2))
        figure.subplots_adjust(left=0.065, right=0.985, bottom=0.15, top=0.97)
        axes = figure.subplots()
        for pen, one in profiles:
            taus = np.array([1, *sorted(r for r in one.ratios if r < MAX_TAU), MAX_TAU])
            _line(axes, pen, taus, one.share_within(taus), drawstyle="steps-post", linewidth=1.6)
        axes.set(xlim=(1, MAX_TAU), xlabel="time allowed, as a multiple of the fastest entry's")
        axes.set(ylim=(-0.03, 1.03), ylabel="workloads reached")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        return _svg(figure)


def _draw_result(axes: Axes, field: str, pen: Pen, result: Result, window: Window) -> None:
    best = [study.best for study in result.studies]
    if others := [trial for trial in result.trials if trial not in best]:
        _line(axes, pen, *_points(others, field, window), linewidth=0.7, alpha=0.3)
    dots = "." if len(result.studies) == 1 and len(best[0].log.evals) <= 40 else ""
    _line(axes, pen, *_points(best, field, window), linewidth=1.2, marker=dots, markersize=4)
    if hits := [trial.hit for trial in best if trial.hit]:
        x, y = np.array([(getattr(hit, field), hit.value) for hit in hits]).T
        _line(axes, pen, x, y, linewidth=0, marker="o", markersize=5, zorder=3)


def _points(trials: Sequence[Trial], field: str, window: Window) -> tuple[np.ndarray, np.ndarray]:
    """Several curves as one line, with a gap between them."""
    points = []
    for trial in trials:
        points += [(getattr(row, field), row.value) for row in trial.log.evals]
        points.append((math.nan, math.nan))
    x, y = np.array(points).T
    low, high = window
    reach = 1e4 * (high - low)
    return x, np.where(np.isfinite(y), y.clip(low - reach, high + reach), math.nan)


def _line(axes: Axes, pen: Pen, x: np.ndarray, y: np.ndarray, **style: object) -> None:
    (line,) = axes.plot(x, y, color=pen.color, dashes=pen.dashes, gid=f"pen{pen.index}-line")
    line.update(style)


def _window(trials: Sequence[Trial], target: Target) -> Window:
    """The values around the target. The untrained model's would flatten every curve."""
    logs = [trial.log.evals for trial in trials]
    gaps = [target.shortfall(row.value) for log in logs for row in (log[1:] if log[2:] else log)]
    gaps = [gap for gap in gaps if abs(gap) < _LARGEST_GAP]
    behind = [gap for gap in gaps if gap > 0]
    # The target sets the scale unless all values are far from it, as they may be from a zero.
    close = [gap for gap in behind if gap < 1e3 * max(1.0, abs(target.value))]
    behind = close or behind or [0.1 * abs(target.value) or 1.0]
    near, far = min([0.0, *gaps]), min(max(behind), 4 * float(np.median(behind)))
    margin = 0.08 * (far - near)
    if target.metric.higher_is_better:
        return target.value - far - margin, target.value - near + margin
    return target.value + near - margin, target.value + far + margin


def _svg(figure: Figure) -> str:
    out = io.StringIO()
    figure.savefig(out, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "<svg" + out.getvalue().partition("<svg")[2]
