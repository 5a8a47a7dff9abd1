"""Reserves a trial's folder, and clears what `--overwrite` replaces.

A note says that a trial has begun before it has any record, so that a score counts it if it dies.
Files that timetrial didn't write stay where they are.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterator

from timetrial.common import strict_json
from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.common.trial_folders import OWN_FILE, RESULT, numbered
from timetrial.runners.base import console
from timetrial.runners.base.job import Job
from timetrial.runners.records import ownership

FILE_NAME = "started.json"


def is_unused(trial: Folder) -> bool:
    """Whether there is nothing in it to lose."""
    return all(FILE_NAME in name for name in trial.names())  # Or a part of that file.


def trials(workload_folder: Folder) -> dict[int, Folder]:
    """By their numbers, in order."""
    found = numbered(workload_folder.names(), r"trial_(\d+)")
    return {number: workload_folder / name for number, name in found}


def take_next(job: Job) -> Job:
    """The job under the first trial number that no one else has, or is just taking."""
    with ownership.storage_errors(f"can't write to {job.workload_folder}", error_type=UsageError):
        while True:
            last = max(trials(job.workload_folder), default=0)
            job = dataclasses.replace(job, trial=last + 1, is_reserved=True)
            with contextlib.suppress(FileExistsError):
                job.folder.create(FILE_NAME, strict_json.dumps(_note(job)).encode())
                return job


def write(job: Job) -> None:
    with ownership.storage_errors(f"can't write to {job.folder}", error_type=UsageError):
        job.folder.write_json(FILE_NAME, _note(job))


def _note(job: Job) -> dict[str, object]:
    task = job.task
    note = {"format_version": 1, "workload": task.name, "target": task.target}
    return note | {"metric": dataclasses.asdict(task.metric), "rng_seed": job.rng_seed}


@contextlib.contextmanager
def held(job: Job) -> Iterator[None]:
    """A command that is refused is no trial, and leaves nothing."""
    with ownership.storage_errors(f"can't read {job.folder}", error_type=UsageError):
        names = job.folder.names()
    # A placeholder of an earlier command stands for a trial that died, and stays.
    is_new = not names or job.is_reserved
    if not names and not job.is_rehearsal:
        write(job)
    try:
        yield
    except UsageError:
        with contextlib.suppress(Exception):  # The refusal is the error to report.
            if is_new and is_unused(job.folder):
                job.workload_folder.remove(job.folder.name)
                _remove_if_empty(job.workload_folder, Folder.at(job.options.experiment_dir))
        raise


def _remove_if_empty(folder: Folder, top: Folder) -> None:
    """And then each folder above it, short of `top`."""
    path = folder.path
    with contextlib.suppress(OSError):  # Raised at the first that holds something.
        while folder.is_local and path != top.path:
            os.rmdir(path)
            path = os.path.dirname(path)


def remove_replaced(job: Job) -> None:
    top = Folder.at(job.options.experiment_dir)
    with ownership.storage_errors(f"can't clear {top / job.experiment}", error_type=UsageError):
        for name in job.replaces:
            if name.endswith(".json"):
                top.remove(name)
                continue
            empty(top / name)
            if left := (top / name).names():
                console.warn(f"{top / name} keeps what timetrial didn't write: {', '.join(left)}.")
            _remove_if_empty(top / name, top)


def empty(trial: Folder, but: str | None = None) -> None:
    """The result goes first and the claims last, so that after a kill the rest is still ours."""
    names = [name for name in trial.names() if OWN_FILE.fullmatch(name) and name != but]
    for name in sorted(names, key=lambda n: (n != RESULT, n.startswith("owner_"))):
        trial.remove(name)
