"""Notes that a trial has begun, before it has any record, so that a score counts it if it dies."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator

from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.runners.base.job import Job
from timetrial.runners.records import ownership

FILE_NAME = "started.json"


def is_unused(trial: Folder) -> bool:
    """Whether there is nothing in it to lose."""
    return all(FILE_NAME in name for name in trial.names())  # Or a part of that file.


def write(job: Job) -> None:
    definition = job.definition
    note = {"format_version": 1, "workload": definition.name, "target": definition.target}
    note["metric"] = dataclasses.asdict(definition.metric)
    with ownership.storage_errors(f"can't write to {job.folder}", error_type=UsageError):
        job.folder.write_json(FILE_NAME, note)


@contextlib.contextmanager
def held(job: Job) -> Iterator[None]:
    """A command that is refused is no trial, and leaves nothing."""
    with ownership.storage_errors(f"can't read {job.folder}", error_type=UsageError):
        is_new = not job.folder.names()
    if is_new:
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
