"""Which seed a command's trials get: never one that chose their point or set their target."""

import contextlib
import fnmatch
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from timetrial.common import trial_folders
from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.runners.base import console, seeds
from timetrial.runners.base.job import Job
from timetrial.runners.records import documents, reservation
from timetrial.runners.sweeps.request import Request


def choose(requests: Sequence[Request], jobs: Sequence[Job]) -> int:
    """One for all the requests, so that their trials are pairs."""
    options, is_calibration = requests[0].options, requests[0].is_calibration
    own = (job.folder for job in jobs if options.resume_last_run)
    resumed, given = next(_stored(own), None), options.rng_seed
    if given is None and resumed is not None:
        return resumed
    if given is None:
        given = _shared_or_drawn(requests[0], jobs)
    seed = seeds.derive(given, "calibration") if is_calibration else given
    spent = {seed for request in requests for seed in _tuning_seeds(request)}
    while seed in spent:
        seed = seeds.derive(seed, "fresh")
    if resumed in (given, seeds.derive(given, "fresh")):
        return resumed
    if seed != given and not is_calibration:
        console.say(f"The seed {given} chose this point, so a fresh one judges it: {seed}.")
    return seed


def _shared_or_drawn(request: Request, jobs: Sequence[Job]) -> int:
    """Trials that join a sweep take the seed of those that are in it."""
    options = request.options
    joined = [] if options.overwrite and not request.is_slice else jobs
    folders = {job.workload_folder.path: job.workload_folder for job in joined}
    earlier = (trial for each in folders.values() for trial in reservation.trials(each).values())
    if (seed := next(_stored(earlier), None)) is not None:
        return seed
    if request.is_slice and request.space and (request.space.dimensions or options.same_seed):
        console.warn(
            "without one --rng_seed, slices that start together each draw their own seed, and "
            "sample from their own sequence."
        )
    return seeds.draw()


def _tuning_seeds(request: Request) -> Iterable[int]:
    """A `best.json` that doesn't name them is beside the trials that had them."""
    if request.space and request.space.chosen_by:
        return request.space.chosen_by
    file = Path(request.options.tuning_search_space or "").expanduser()
    if not fnmatch.fnmatch(file.name, "best*.json"):
        return ()
    workload = f"{request.task.name}_{request.options.framework}"
    folders = (
        Folder.at(each) for at in ("", "study_*/") for each in file.parent.glob(at + workload)
    )
    return _stored(one.folder for each in folders for one in trial_folders.under(each, 1))


def _stored(trials: Iterable[Folder]) -> Iterator[int]:
    for trial in trials:
        # The note comes first, as it is removed once there is a record.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError, KeyError):
            yield trial.read_json(reservation.FILE_NAME)["rng_seed"]
            continue
        with contextlib.suppress(UsageError):  # Another program's.
            if provenance := documents.read_provenance(trial):
                yield provenance["seed"]["rng_seed"]
