"""A folder of runs as pandas frames. The column names are public: add to them, rename none."""

import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from timetrial.common.storage import Folder
from timetrial.scoring import diagnostics, discovery, targets
from timetrial.scoring.leaderboard import Leaderboard, build_leaderboard
from timetrial.scoring.optimizers import find_optimizers
from timetrial.scoring.trials import Trial, load_trials
from timetrial.scoring.verdicts import readings

_KEYS = {"entry": "string", "workload": "string", "study": "Int64", "trial": "int64"}
_TRIAL_COLUMNS = {
    **_KEYS,
    **dict.fromkeys(("optimizer", "precision", "framework", "seed", "status"), "string"),
    **dict.fromkeys(("time_sec", "steps", "tokens"), "float64"),
    **dict.fromkeys(("time_to_target_sec", "steps_to_target", "tokens_to_target"), "float64"),
    **dict.fromkeys(("interpolated_steps", "interpolated_tokens"), "float64"),
    **dict.fromkeys(("final_validation_loss", "best_validation_loss"), "float64"),
    "metric": "string",
    **dict.fromkeys(("final_validation_metric", "best_validation_metric"), "float64"),
    **dict.fromkeys(("non_standard", "folder"), "string"),
    "interpolated_time_sec": "float64",
    "replicate": "Int64",
    "emulated": "bool",
    **diagnostics.COLUMNS,
}
# Each with its field of `Eval`.
_CURVE_COLUMNS = {
    "step": "step",
    "tokens": "tokens",
    "time_sec": "time_sec",
    "train_loss": "train_loss",
    "validation_loss": "loss",
    "validation_metric": "value",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Runs:
    """The runs under a folder. The frames join on `entry`, `workload`, `study` and `trial`.

    Attributes:
        trials: a row for each trial. docs/paper.md lists the columns. Each hyperparameter has a
            column, with the prefix `hparam_` if its name is taken. The time to a missed target is
            infinite. A diverged trial's final loss and metric are the worst possible, and those of
            a trial that was cut short are NaN. `replicate` numbers the studies as `score` counts
            them, and is missing for a trial that `score` leaves out.
        curves: a row for each eval, with `step`, `tokens`, `time_sec`, `train_loss`,
            `validation_loss` and `validation_metric`.
    """

    trials: pd.DataFrame
    curves: pd.DataFrame
    _measured: Sequence[tuple[dict[str, Any], diagnostics.Diagnostics]] = dataclasses.field(
        default=(), repr=False
    )

    @functools.cached_property
    def layers(self) -> pd.DataFrame:
        """A row for each layer at each measured step: `step`, `layer`, and the root mean squares
        `weight_rms`, `gradient_rms` and `update_rms`. Below bf16, `underflow` and `clipped` are
        the shares of its values that the format loses."""
        rows = [(*map(key.get, _KEYS), *row) for key, own in self._measured for row in own.rows]
        measured = dict.fromkeys(diagnostics.QUANTITIES, "float64")
        return _frame(rows, _KEYS | {"step": "float64", "layer": "string"} | measured)


def load(
    folder: str | os.PathLike[str], workload_targets: str | os.PathLike[str] | None = None
) -> Runs:
    """Reads every trial under a folder, whether it has finished or not.

    Args:
        folder: a folder of experiments, or one experiment: a path or a URL.
        workload_targets: AlgoPerf's `workload_targets.json`, for logs that don't record their
            metric and target. Without it, their metric is the loss and they have no target.

    Returns:
        A `Runs` with three pandas frames: `trials` has a row for each trial, `curves` for each
        eval, and `layers` for each layer at each measured step.

    Raises:
        timetrial.Error: if the folder holds no trials.
    """
    given = targets.read_targets(workload_targets)
    places, strays = discovery.find_trials(Folder.at(folder))
    for stray in strays:
        warnings.warn(stray, stacklevel=2)
    judged, _ = load_trials(places, given, need_targets=False)
    return of_board(build_leaderboard(judged, None))


def of_board(board: Leaderboard) -> Runs:
    optimizers = {e.name: one.name for one in find_optimizers(board) for e in one.entries}
    found = list(_keyed_trials(board))
    rows = [key | {"optimizer": optimizers[key["entry"]]} | _row(trial) for key, trial in found]
    trials = _frame(rows, _TRIAL_COLUMNS)
    points = pd.DataFrame([trial.hyperparameters for _, trial in found], index=trials.index)
    for name in points:
        column = name
        while column in trials or (column != name and column in points):
            column = f"hparam_{column}"
        trials[column] = points[name]
    settings = pd.DataFrame([_settings(trial) for _, trial in found], index=trials.index)
    for name in settings:  # A hyperparameter keeps its name.
        column = name
        while column in trials:
            column = f"setting_{column}"
        trials[column] = settings[name]
    evals = [
        key | {column: getattr(row, field) for column, field in _CURVE_COLUMNS.items()}
        for key, trial in found
        for row in trial.log.evals
    ]
    curves = _frame(evals, _KEYS | dict.fromkeys(_CURVE_COLUMNS, "float64"))
    return Runs(trials, curves, [(key, trial.diagnostics) for key, trial in found])


def _frame(rows: list[Any], types: dict[str, str]) -> pd.DataFrame:
    """Text is left to pandas, whose usual type compares with a missing value and doesn't raise."""
    numeric = {name: kind for name, kind in types.items() if kind != "string"}
    return pd.DataFrame(rows, columns=list(types)).astype(numeric)


def _keyed_trials(board: Leaderboard) -> Iterator[tuple[dict[str, Any], Trial]]:
    for entry in board.entries:
        for workload, result in entry.results.items():
            replicates = {t: k for k, study in enumerate(result.studies) for t in study.trials}
            trials = (*replicates, *result.left_out)
            for trial in sorted(trials, key=lambda trial: trial.place.order):
                folder = trial.place.study
                study = int(folder.rpartition("_")[2]) if folder else None
                key = zip(_KEYS, (entry.name, workload, study, trial.place.number), strict=True)
                yield dict(key, replicate=replicates.get(trial)), trial


def _row(trial: Trial) -> dict[str, Any]:
    evals = trial.log.evals
    row = {
        "precision": trial.facts.get("precision"),
        "framework": trial.place.framework,
        "seed": trial.seed,
        "status": _status(trial),
        "best_validation_loss": min((r.loss for r in evals if math.isfinite(r.loss)), default=None),
        "metric": trial.metric.name,
        "best_validation_metric": trial.best_value,
        "non_standard": "; ".join(trial.non_standard) or None,
        "folder": str(trial.place.folder),
        "emulated": trial.is_emulated,
        **trial.diagnostics.columns(),
    }
    if evals:
        row |= {"time_sec": evals[-1].time_sec, "steps": evals[-1].step, "tokens": evals[-1].tokens}
    if trial.target:
        row["time_to_target_sec"] = trial.time_sec
        row["interpolated_time_sec"] = readings.to_target(trial, "time_sec").value
        hit = next((r for r in evals if trial.target.shortfall(r.value) <= 0), None)
        for name, axis in (("steps", "step"), ("tokens", "tokens")):
            row[f"{name}_to_target"] = getattr(hit, axis) if hit else math.inf
            row[f"interpolated_{name}"] = readings.to_target(trial, axis).value
    if trial.diverged:
        worst = -math.inf if trial.metric.higher_is_better else math.inf
        row |= {"final_validation_loss": math.inf, "final_validation_metric": worst}
    elif evals and trial.ran_to_its_end:
        row |= {"final_validation_loss": evals[-1].loss, "final_validation_metric": evals[-1].value}
    return row


def _settings(trial: Trial) -> dict[str, Any]:
    record = trial.record
    given = {**record.settings, "parameters": record.parameters} if record else {}
    known = {name: math.nan if value is None else value for name, value in given.items()}
    usual = dict.fromkeys(("parameters", "batch_size", "budget_steps", "budget_tokens"), math.nan)
    return {"flops": trial.flops} | usual | known


def _status(trial: Trial) -> str:
    """That of `result.json` where there is one, so that the two never disagree."""
    if trial.record:
        return trial.record.status
    return "diverged" if trial.diverged else trial.outcome.replace(" ", "_")
