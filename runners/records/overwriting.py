"""Removes what `--overwrite` replaces. Files that timetrial didn't write stay where they are."""

from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.common.trial_folders import OWN_FILE
from timetrial.runners.base import console
from timetrial.runners.base.job import Job
from timetrial.runners.records import documents, ownership, reservation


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
            reservation.remove_if_empty(top / name, top)


def empty(trial: Folder, but: str | None = None) -> None:
    """The result goes first and the claims last, so that after a kill the rest is still ours."""
    names = [name for name in trial.names() if OWN_FILE.fullmatch(name) and name != but]
    for name in sorted(names, key=lambda n: (n != documents.RESULT, n.startswith("owner_"))):
        trial.remove(name)
