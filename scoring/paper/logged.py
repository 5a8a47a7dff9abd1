"""What the plug-ins logged in `measurements.csv`, against steps."""

import io
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from timetrial.common.errors import UsageError
from timetrial.scoring import files
from timetrial.scoring.findings import Workload
from timetrial.scoring.paper import drawing
from timetrial.scoring.paper.drawing import Pen
from timetrial.scoring.trials import Trial

CAPTION = "Logged by the plug-in, in the best trial of each entry's first study."
MOST_FIGURES = 12

_FILE = "measurements.csv"
_STEP = "global_step"
_RUNNERS_COLUMNS = (_STEP, "score", "tokens", "total_duration", "preemption_count")
_MOST_POINTS = 400


def read(workload: Workload) -> tuple[dict[str, dict[str, pd.Series]], list[str]]:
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


def figure(name: str, by_entry: Mapping[str, pd.Series], pens: Mapping[str, Pen]) -> Figure:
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
    if len(series) <= _MOST_POINTS:
        return series
    values = series.reset_index(drop=True)
    stretches = values.groupby(np.arange(len(values)) * (_MOST_POINTS // 2) // len(values))
    return series.iloc[np.union1d(stretches.idxmin(), stretches.idxmax())]
