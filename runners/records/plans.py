"""Notes of the trials that a command means to run, so that others can see and cancel them.

No result depends on a plan. What has been done is in the trials' own folders.
"""

import contextlib
import dataclasses
import os
import posixpath
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from timetrial.common import processes
from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.common.trial_folders import EXPERIMENT_LEVELS, PLANS
from timetrial.runners.base.job import Job
from timetrial.runners.records.ownership import storage_errors

_PREFIX, _CANCELLED = "timetrial-", "cancelled.json"
_MOST_LEVELS = EXPERIMENT_LEVELS + 5  # An experiment's name may have folders in it.


@dataclasses.dataclass(frozen=True)
class Plan:
    """The trials of one local sweep, or of one Slurm array, whose job has this name."""

    name: str
    #: The --experiment_dir. The plans in a copy of it aren't the copy's own.
    top: str
    #: Within `top`.
    trials: list[str]
    #: A local sweep's `processes.identity`.
    process: dict[str, Any] | None = None
    #: The folder of an array's logs, what each of its trials was asked to be, and its turn.
    logs: str | None = None
    digests: list[str] = dataclasses.field(default_factory=list)
    number: int = 0

    def may_be_running(self) -> bool:
        """Of a local sweep. One on another machine can't be seen from here."""
        process = self.process or {}
        return processes.is_elsewhere(process) or processes.find(process) is not None


def new(jobs: Sequence[Job], **more: Any) -> Plan:
    top = Folder.at(jobs[0].options.experiment_dir)
    return Plan(_PREFIX + secrets.token_hex(6), _real(top), [*map(place_of, jobs)], **more)


def place_of(job: Job) -> str:
    return posixpath.relpath(job.folder.path, Folder.at(job.options.experiment_dir).path)


def write(top: Folder, plan: Plan) -> None:
    with storage_errors(f"can't write to {top}", error_type=UsageError):
        (top / PLANS).write_json(f"{plan.name}.json", dataclasses.asdict(plan))


def remove(top: Folder, plan: Plan) -> None:
    (top / PLANS).remove(f"{plan.name}.json")


def read(top: Folder) -> list[Plan]:
    """The oldest array first."""
    found, home = [], top / PLANS
    with storage_errors(f"can't read {home}", error_type=UsageError):
        for name in (n for n in home.names() if n.startswith(_PREFIX) and n.endswith(".json")):
            with contextlib.suppress(
                FileNotFoundError, ValueError, TypeError
            ):  # It has just ended.
                found.append(Plan(**home.read_json(name)))
    return sorted((plan for plan in found if plan.top == _real(top)), key=lambda plan: plan.number)


def around(folder: Folder) -> Iterator[Folder]:
    """Each --experiment_dir with plans that is this folder, holds it, or is directly inside it."""
    above, path = list[Folder](), folder.path
    while len(above) < _MOST_LEVELS and path.strip("/"):
        above.append(Folder(folder.fs, path))
        path = posixpath.dirname(path)
    for top in (*above, *(folder / name for name in folder.names())):
        with contextlib.suppress(OSError):  # Not all that is above may be read.
            if top.has(PLANS):
                yield top


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


@contextlib.contextmanager
def announced(jobs: Sequence[Job]) -> Iterator[None]:
    """While this process runs them."""
    top, plan = Folder.at(jobs[0].options.experiment_dir), new(jobs, process=processes.identity())
    is_new = not top.has("")
    with contextlib.suppress(UsageError, OSError):  # The trials can do without.
        for old in read(top):
            if old.process and not old.may_be_running():  # Its sweep was killed.
                remove(top, old)
        write(top, plan)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Raised for a folder that holds something.
            remove(top, plan)
            for folder in (top / PLANS, *[top] * is_new) if top.is_local else ():
                os.rmdir(folder.path)


def note_cancellation(top: Folder, folder: Folder) -> None:
    """So that a command that is attached queues nothing more."""
    place = posixpath.relpath(folder.path, top.path) if is_within(folder.path, top.path) else "."
    with storage_errors(f"can't write to {top}"):
        (top / PLANS).write_json(_CANCELLED, {"token": secrets.token_hex(4), "place": place})


def last_cancellation(top: Folder) -> dict[str, str] | None:
    with contextlib.suppress(FileNotFoundError, ValueError):
        return (top / PLANS).read_json(_CANCELLED)
    return None


def _real(top: Folder) -> str:
    return os.path.realpath(top.path) if top.is_local else str(top)
