"""Notes that a trial has begun, before it has any record, so that a score counts it if it dies."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator

from timetrial.common import strict_json
from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.runners.base.job import Job
from timetrial.runners.records import ownership

FILE_NAME = "started.json"


def is_unused(trial: Folder) -> bool:
    """Whether there is nothing in it to lose."""
    return all(FILE_NAME in name for name in trial.names())  # Or a part of that file.


def take_next(job: Job) -> Job:
    """The job under the first trial number that no one else has, or is just taking."""
    with ownership.storage_errors(f"can't write to {job.workload_folder}", error_type=UsageError):
        while True:
            taken = (re.fullmatch(r"trial_(\d+)", name) for name in job.workload_folder.names())
            last = max((int(match[1]) for match in taken if match), default=0)
            job = dataclasses.replace(job, trial=last + 1, is_reserved=True)
            with contextlib.suppress(FileExistsError):
                job.folder.create(FILE_NAME, strict_json.dumps(_note(job)).encode())
                return job


def write(job: Job) -> None:
    with ownership.storage_errors(f"can't write to {job.folder}", error_type=UsageError):
        job.folder.write_json(FILE_NAME, _note(job))


def _note(job: Job) -> dict[str, object]:
    definition = job.definition
    note = {"format_version": 1, "workload": definition.name, "target": definition.target}
    return note | {"metric": dataclasses.asdict(definition.metric)}


@contextlib.contextmanager
def held(job: Job) -> Iterator[None]:
    """A command that is refused is no trial, and leaves nothing."""
    with ownership.storage_errors(f"can't read {job.folder}", error_type=UsageError):
        names = job.folder.names()
    # A placeholder of an earlier command stands for a trial that died, and stays.
    is_new = not names or job.is_reserved
    if not names:
        write(job)
    try:
        yield
    except UsageError:
        with contextlib.suppress(Exception):  # The refusal is the error to report.
            if is_new and is_unused(job.folder):
                job.workload_folder.remove(job.folder.name)
                _remove_empty_parents(job)
        raise


def _remove_empty_parents(job: Job) -> None:
    path, top = job.workload_folder.path, Folder.at(job.options.experiment_dir).path
    while job.folder.is_local and path != top:
        os.rmdir(path)  # It raises at the first that holds something.
        path = os.path.dirname(path)
