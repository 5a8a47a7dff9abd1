"""Finding the trials under a folder, by AlgoPerf's layout."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.scoring import eval_log, trial_facts

MAX_DEPTH = 24

_TRIAL = re.compile(r"trial_(\d+)", re.IGNORECASE)
_WORKLOAD = re.compile(r"(.+)_(pytorch|jax)", re.IGNORECASE)
_STUDY = re.compile(r"study_\d+", re.IGNORECASE)
_LAYOUT = "<experiment>[/study_<k>]/<workload>_<framework>/trial_<n>"


@dataclasses.dataclass(frozen=True)
class TrialFolder:
    """`path` is relative to the folder being scored. `study` is "" without a study level."""

    folder: Folder
    file_names: tuple[str, ...]
    path: str
    submission: str
    study: str
    workload: str
    framework: str
    number: int


def find_trials(root: Folder) -> tuple[list[TrialFolder], list[str]]:
    """The trials at or under `root`, and a warning for each log that is outside the layout."""
    trials, warnings = [], []
    top_names = _names(root)
    for folder, names in _walk(root, depth=0):
        if trial := _place(root, top_names, folder, names):
            trials.append(trial)
        else:
            warnings.append(f"{folder} is left out: its path is not {_LAYOUT}.")
    if not trials:
        reason = f"has no folders like {_LAYOUT}" if top_names else "is missing, empty or a file"
        raise UsageError(f"no trials to score: {root} {reason}.")
    trials.sort(key=lambda t: (t.submission, len(t.study), t.study, t.workload, t.number))
    return trials, warnings


def _walk(folder: Folder, depth: int) -> Iterator[tuple[Folder, list[str]]]:
    names = _names(folder)
    if any(name == eval_log.FILE_NAME or trial_facts.is_record(name) for name in names):
        if _TRIAL.fullmatch(folder.name):
            yield folder, names
            return
        if eval_log.FILE_NAME in names:
            yield folder, names
    if names and depth == MAX_DEPTH:
        raise UsageError(f"{folder} is over {MAX_DEPTH} folders deep. Is there a loop of links?")
    inside = [found for name in names for found in _walk(folder / name, depth + 1)]
    yield from inside
    # A trial that was killed before it wrote anything still counts.
    if not inside and _TRIAL.fullmatch(folder.name) and folder.fs.isdir(folder.path):
        yield folder, names


def _names(folder: Folder) -> list[str]:
    try:
        return folder.names()
    except OSError as error:
        raise UsageError(f"can't list {folder}: {error.strerror or error!r}.") from None


def _place(
    root: Folder, top_names: list[str], folder: Folder, names: list[str]
) -> TrialFolder | None:
    path, top = PurePosixPath(folder.path), PurePosixPath(root.path)
    trial, workload = _TRIAL.fullmatch(path.name), _WORKLOAD.fullmatch(path.parent.name)
    if not trial or not workload:
        return None
    experiment, study = path.parent.parent, ""
    if _STUDY.fullmatch(experiment.name):
        experiment, study = experiment.parent, experiment.name
    if top in experiment.parents:
        submission = str(experiment.relative_to(top))
    else:
        submission = "." if experiment.name in top_names else experiment.name or "."
    return TrialFolder(
        folder=folder,
        file_names=tuple(names),
        path=str(path.relative_to(top)) if path != top else path.name,
        submission=submission,
        study=study,
        workload=workload[1],
        framework=workload[2].lower(),
        number=int(trial[1]),
    )
