"""Which experiment, study and workload each trial is of, by AlgoPerf's layout."""

import dataclasses
import re
from pathlib import PurePosixPath

from timetrial.common import trial_folders
from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder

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

    @property
    def order(self) -> tuple[str | int, ...]:
        return self.submission, len(self.study), self.study, self.workload, self.number


def find_trials(root: Folder) -> tuple[list[TrialFolder], list[str]]:
    """The trials at or under `root`, and a warning for each log that is outside the layout."""
    trials, warnings = [], []
    found = list(trial_folders.under(root))
    top_names = root.names()
    for one in found:
        if trial := _place(root, top_names, one):
            trials.append(trial)
        elif one.number is not None or trial_folders.EVAL_LOG in one.names:
            warnings.append(f"{one.folder} is left out: its path is not {_LAYOUT}.")
    if not trials:
        reason = f"has no folders like {_LAYOUT}" if top_names else "is missing, empty or a file"
        raise UsageError(f"no trials to score: {root} {reason}.")
    trials.sort(key=lambda trial: trial.order)
    return trials, warnings


def _place(root: Folder, top_names: list[str], found: trial_folders.Found) -> TrialFolder | None:
    path, top = PurePosixPath(found.folder.path), PurePosixPath(root.path)
    workload = _WORKLOAD.fullmatch(path.parent.name)
    if found.number is None or not workload:
        return None
    experiment, study = path.parent.parent, ""
    if _STUDY.fullmatch(experiment.name):
        experiment, study = experiment.parent, experiment.name
    if top in experiment.parents:
        submission = str(experiment.relative_to(top))
    else:
        submission = "." if experiment.name in top_names else experiment.name or "."
    return TrialFolder(
        folder=found.folder,
        file_names=found.names,
        path=str(path.relative_to(top)) if path != top else path.name,
        submission=submission,
        study=study,
        workload=workload[1],
        framework=workload[2].lower(),
        number=found.number,
    )
