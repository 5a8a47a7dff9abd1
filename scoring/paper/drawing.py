"""What all figures share: a column's width, each entry's pen, a legend and the file formats."""

import dataclasses
import functools
import io
import itertools
import textwrap
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import font_manager
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from timetrial.scoring import text
from timetrial.scoring.optimizers import Optimizer
from timetrial.scoring.precisions import MODES, NUDGED, RANKS

WIDTH_INCHES = 3.25
INK = "#111827"
MARK = " (non-standard)"

#: A label in a legend, and the style of its line.
Key = tuple[str, dict[str, Any]]
#: A marker, and the lengths of a line's dashes and gaps.
Style = tuple[str, tuple[float, ...]]

_COLORS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6f42c1", "#8c564b"),
    *("#6b7280", "#b2182b", "#7f9c00", "#00a5b5", "#1f2937", "#f472b6", "#1e3a8a", "#b08d57"),
    *("#14532d", "#a78bfa", "#fb7185", "#86c99a", "#a21caf", "#d4c400", "#5f8a8b", "#5b1a1a"),
)
#: These have the first colours.
_BASELINES = (
    "adamw",
    "muon",
    "nadamw",
    "schedule_free_adamw",
    "soap",
    "shampoo",
    "ademamix",
    "lion",
)
#: Each mode's marker and dashes.
_STYLES: dict[str, Style] = {
    "fp32": ("o", ()),
    "tf32": ("D", (5, 1.2, 1, 1.2)),
    "bf16": ("s", (3.5, 1.5)),
    "fp16": ("v", (7, 1.5)),
    "fp8": ("P", (2, 1)),
    "mxfp8": ("X", (4, 1, 1, 1, 1, 1)),
    "nvfp4": ("*", (1, 2.6)),
    NUDGED: ("^", (1, 1.2)),
}
#: For the optimizer's formats. With the modes they are too many for a style each in every report.
_SPARE_MARKERS = "<>dphH8"
_SPARE_DASHES = ((5, 4), (1, 1, 1, 4), (11, 1.5, 2, 1.5), (2.5, 1, 2.5, 5), (1, 5), (13, 4))
_LONGEST_LINE, _KEY_WIDTH = 48, 9  # In letters.
_THEME = {
    "text.parse_math": False,  # A name may hold dollar signs.
    "pdf.fonttype": 42,  # Publishers refuse Type 3.
    "svg.fonttype": "none",
    "svg.hashsalt": "timetrial",
    "font.size": 7.5,
    "legend.fontsize": 7,
    "lines.linewidth": 1.1,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.edgecolor": "#6b7280",
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#eceef1",
    "grid.linewidth": 0.6,
}


@dataclasses.dataclass(frozen=True)
class Pen:
    """How one entry is drawn everywhere: its optimizer's colour, and its mode's line and marker."""

    index: int
    color: str
    optimizer: str
    mode: str
    style: Style = _STYLES["fp32"]

    @property
    def dashes(self) -> tuple[float, ...]:
        return self.style[1]

    @property
    def line(self) -> dict[str, Any]:
        return {"color": self.color, "dashes": self.dashes, "gid": f"pen{self.index}-line"}

    @property
    def dots(self) -> dict[str, Any]:
        return self.line | {"marker": self.style[0], "markersize": 3.2, "linewidth": 0}


@dataclasses.dataclass(frozen=True)
class Drawing:
    """`name` is the stem of its PDF. One that only the report shows has none."""

    name: str
    caption: str
    svg: str
    pdf: bytes


def colors_of(names: Iterable[str]) -> dict[str, str]:
    """A name has one colour in every report, unless an earlier name in the alphabet has it too."""
    own = {name: _COLORS[_BASELINES.index(name)] for name in _BASELINES}
    others, wanted = _COLORS[len(_BASELINES) :], sorted(set(names))
    starts = {
        n: zlib.crc32(n.encode(errors="replace")) % len(others) for n in wanted if n not in own
    }
    first_owners = {start: name for name, start in reversed(starts.items())}
    own |= {name: others[start] for start, name in first_owners.items()}
    for name in (name for name in starts if name not in own):
        turns = (*others[starts[name] :], *others[: starts[name]])
        own[name] = min(turns, key=list(own.values()).count)
    return {name: own[name] for name in wanted}


def pens_of(
    optimizers: Sequence[Optimizer], colors: Mapping[str, str] | None = None
) -> dict[str, Pen]:
    pens: dict[str, Pen] = {}
    colors = colors or colors_of(optimizer.name for optimizer in optimizers)
    styles = _styles({entry.fact("precision") for one in optimizers for entry in one.entries})
    for optimizer in optimizers:
        for entry in optimizer.entries:
            color, mode = colors[optimizer.name], entry.fact("precision")
            style = styles.get(mode, _STYLES["fp32"])
            pens[entry.name] = Pen(len(pens), color, optimizer.name, mode, style)
    return pens


def _styles(present: set[str]) -> dict[str, Style]:
    """The labels with an optimizer's format take the spare markers, and then the absent modes'."""
    others = [label for label in RANKS if label in present and label not in MODES]
    markers = [*_SPARE_MARKERS[:4], *(s[0] for mode, s in _STYLES.items() if mode not in present)]
    markers += _SPARE_MARKERS[4:]
    spare = zip(itertools.cycle(markers), itertools.cycle(_SPARE_DASHES))
    return _STYLES | dict(zip(others, spare, strict=False))


def keys_of(pens: Mapping[str, Pen], with_dots: bool = False) -> list[Key]:
    """A key for each label, or if that is shorter, one for each colour and one for each mode."""
    keys = [(label, pen.dots if with_dots else pen.line) for label, pen in pens.items()]
    short = crossed_keys(list(pens.values()), with_dots)
    is_marked = any(label.endswith(MARK) for label in pens)
    return keys if is_marked or len(keys) <= len(short) else short


def crossed_keys(pens: Sequence[Pen], with_dots: bool) -> list[Key]:
    colors = {pen.optimizer: {"color": pen.color, "linewidth": 4} for pen in pens}
    inked = {pen.mode: dataclasses.replace(pen, color=INK, index=-1) for pen in pens}
    modes = {
        m: pen.dots | {"linewidth": 1.1} if with_dots else pen.line for m, pen in inked.items()
    }
    return [*colors.items(), *modes.items()]


def marked(pens: Mapping[str, Pen], is_standard: Mapping[str, bool]) -> dict[str, Pen]:
    """The pens of these entries by label. A mark that all would bear is left to the tables."""
    mark = MARK * any(is_standard.values())
    return {n + mark * (not is_standard[n]): pen for n, pen in pens.items() if n in is_standard}


def theme() -> AbstractContextManager[None]:
    """Figures are made and saved inside this, whatever the user's matplotlibrc says."""
    return matplotlib.style.context(["default", _THEME])


def new_figure(keys: Sequence[Key], height_inches: float = 2.0) -> Figure:
    """A figure with a legend of these labels and line styles below, for which it grows."""
    labels = [_wrapped(drawable(label)) for label, _ in keys]
    for columns in (3, 2, 1):
        stacks = [stack for stack in np.array_split(np.array(labels), columns) if len(stack)]
        if sum(max(map(len, stack)) + _KEY_WIDTH for stack in stacks) <= _LONGEST_LINE + _KEY_WIDTH:
            break
    lines = max((sum(label.count("\n") + 1 for label in stack) for stack in stacks), default=0)
    figure = Figure((WIDTH_INCHES, height_inches + 0.135 * lines), layout="constrained")
    legend = figure.legend(
        [Line2D([], [], **style) for _, style in keys],
        ["-"] * len(keys),  # Older versions leave out a label that starts with an underscore.
        loc="outside lower center",
        ncols=columns,
        frameon=False,
        handlelength=2.6,
        columnspacing=1.2,
        labelspacing=0.35,
        borderpad=0,
    )
    for shown, label in zip(legend.get_texts(), labels, strict=True):
        shown.set_text(label)
    return figure


def drawable(label: str) -> str:
    """Spells by its code any letter that the font lacks, which would be drawn as an empty box."""
    return "".join(c if ord(c) in _letters() else f"U+{ord(c):04X}" for c in text.printable(label))


def side_label(label: str) -> str:
    """Broken into lines that fit a plot's height."""
    return textwrap.fill(drawable(label), 27, max_lines=3)


def title(label: str) -> str:
    """Broken into lines that fit a plot's width."""
    return textwrap.fill(drawable(label), _LONGEST_LINE - 6, max_lines=3)


def round_ticks(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    if 1e4 <= max(map(abs, axis.get_view_interval())) < 1e15:
        axis.set_major_formatter(EngFormatter(sep=""))


def render(figure: Figure, name: str, caption: str) -> Drawing:
    svg, pdf = io.StringIO(), io.BytesIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    if name:
        figure.set_layout_engine("none")  # The layout is done, and it is half of the work.
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return Drawing(name, caption, "<svg" + svg.getvalue().partition("<svg")[2], pdf.getvalue())


def _wrapped(label: str) -> str:
    return "\n".join(label[i : i + _LONGEST_LINE] for i in range(0, len(label), _LONGEST_LINE))


@functools.cache
def _letters() -> frozenset[int]:
    return frozenset(font_manager.get_font(font_manager.findfont("DejaVu Sans")).get_charmap())
