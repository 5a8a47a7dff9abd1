"""Finds what is left of the sweep that a command with `--overwrite` replaces."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from timetrial.common.storage import Folder
from timetrial.runners.base.job import Job
from timetrial.runners.records import ownership, reservation
from timetrial.runners.sweeps import entries, search_space
from timetrial.runners.sweeps.request import Request

_OF_ONE_SWEEP = ("tuning_search_space", "hparams", "grid", "rng_seed")


def names(request: Request, jobs: Sequence[Job]) -> tuple[str, ...]:
    """Its best points' files and its trials, within --experiment_dir. `jobs` are the request's.

    A slice of the trials, or a study that is named, leaves the other jobs' shares alone.
    """
    first, options = jobs[0], request.options
    top, workload = Folder.at(options.experiment_dir), first.workload_folder.name
    experiment = entries.experiment_of(first)
    studies = [name for name in (top / experiment).names() if re.fullmatch(r"study_\d+", name)]
    own = {(job.experiment, job.trial) for job in jobs}
    shared = {job.experiment for job in jobs if request.is_slice}

    def is_anothers(place: str, number: int, trial: Folder) -> bool:
        if place not in shared or (place, number) in own:
            return False
        return number <= (options.num_tuning_trials or 1) or _is_of_same_sweep(trial, request)

    old = {
        f"{place}/{workload}/{trial.name}": trial
        for place in (experiment, *(f"{experiment}/{study}" for study in studies))
        for number, trial in reservation.trials(top / place / workload).items()
        if ownership.attempts(trial) or trial.has(reservation.FILE_NAME)
        if not is_anothers(place, number, trial)
    }
    return (*_best_files(first, [*old.values()]), *old) if old else ()


def _is_of_same_sweep(trial: Folder, request: Request) -> bool:
    """Whether it ran as a slice of this search, by a job that counted more trials."""
    flags = _read(trial, "flags_0.json") or {}
    is_same = all(flags.get(name) == getattr(request.options, name) for name in _OF_ONE_SWEEP)
    return is_same and bool(flags.get("hparam_start_index"))


def _best_files(job: Job, old: Sequence[Folder]) -> Iterator[str]:
    """Those that rank the old trials, unless the new ones are run from them."""
    top, workload = Folder.at(job.options.experiment_dir), job.workload_folder.name
    spaces = job.options.tuning_search_space
    for place in dict.fromkeys((entries.experiment_of(job), entries.STUDY.sub("", job.experiment))):
        for name in (f"{place}/best.json", f"{place}/best_{job.definition.name}.json"):
            if spaces and Folder.at(spaces).path == top.file(name):
                continue
            match _read(top, name):
                case [{search_space.NOTE: {"workload": ranked}}]:
                    yield from [name] * (ranked == workload)
                case [point] if any(_read(trial, "hparams.json") == point for trial in old):
                    yield name


def _read(folder: Folder, name: str) -> Any:
    with contextlib.suppress(OSError, ValueError):
        return folder.read_json(name)
    return None
