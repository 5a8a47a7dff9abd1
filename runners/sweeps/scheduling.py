"""Turns requests into the trials to run, each with its folder, seed and point."""

import contextlib
import dataclasses
import fnmatch
import re
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from timetrial.common import trial_folders
from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.runners.base import console, seeds
from timetrial.runners.base.job import Job
from timetrial.runners.base.options import Options
from timetrial.runners.plugins import plugin_source
from timetrial.runners.records import documents, ownership, reservation
from timetrial.runners.sweeps import earlier_trials, entries
from timetrial.runners.sweeps.request import Request
from timetrial.runners.trials import cadence
from timetrial.workloads import settings

_TIMESTAMP = "%Y-%m-%d-%H-%M-%S"


def jobs_of(*requests: Request, may_exist: bool = False) -> list[Job]:
    """Settles the seed and the folders, which only one rank may do.

    A study is run for every request before the next, so that a machine's drift favours none.
    """
    now, where = time.strftime(_TIMESTAMP), requests[0].options.experiment_dir
    with ownership.storage_errors(f"can't use {where}", error_type=UsageError):
        groups = [_placed(request, now) for request in requests]
        every = [job for group in groups for job in group]
        if not every and requests[0].options.in_group:
            raise UsageError(
                f"none of the workloads has its data in {requests[0].options.data_dir}."
            )
        for job in () if may_exist else every:
            _check_folder(job)
        seed = _choose_seed(requests, every)
        jobs = [
            job
            for request, group in zip(requests, groups, strict=True)
            for job in _settled(request, group, seed)
        ]
        if len(jobs) > 1 and requests[0].options.resume_last_run:
            jobs = earlier_trials.mark_finished(jobs)
    return sorted(jobs, key=lambda job: job.study)


def next_trial(request: Request) -> Job:
    """The request's only trial, added to those that its experiment has."""
    job = reservation.take_next(jobs_of(request, may_exist=True)[0])
    if request.options.rng_seed is None:  # Another call may have drawn a seed at the same moment.
        job = dataclasses.replace(job, rng_seed=_choose_seed([request], [job]))
        reservation.write(job)
    return job


def _placed(request: Request, now: str) -> list[Job]:
    options, task = request.options, request.task
    plugin_path = plugin_source.locate(options.submission_path, options.framework)
    (named,) = entries.named([options], [task.reference_precision])
    try:
        data_location = task.locate(options.data_dir)
    except UsageError as error:
        if not options.in_group:
            raise
        console.warn(f"{named.experiment_name} skips {task.name}: {error}")
        return []
    return [
        Job(options, task, plugin_path, data_location, experiment, 0, study, trial)
        for study, experiment in studies(named, now).items()
        for trial in request.trials
    ]


def _settled(request: Request, jobs: list[Job], seed: int) -> list[Job]:
    """With their seed, points and cadence, and the old sweep that they replace."""
    options = request.options
    # A sweep that is resumed keeps its cadence, so that its trials score as one entry.
    stored = (documents.read_provenance(job.folder) for job in jobs if options.resume_last_run)
    if before := next(filter(None, stored), None):
        close_in = before["rules"].get("evals_close_in", False)
    else:
        close_in = cadence.closes_in(request.task, options)
    points = {
        study: request.space.points(max(request.trials), seeds.derive(seed, "points", study))
        for study in {job.study for job in jobs}
        if request.space
    }
    jobs = [
        dataclasses.replace(
            job,
            rng_seed=seed,
            same_plugin=request.is_calibration,
            point=points[job.study][job.trial - 1] if points else None,
            evals_close_in=close_in,
        )
        for job in jobs
    ]
    for size in (job.batch_size for job in jobs):
        if size is not None and not settings.COUNT[1](size):
            raise UsageError(
                f"the hyperparameter batch_size must be a whole number above 0, not {size!r}. List "
                "its values in a grid or in feasible_points."
            )
    if options.overwrite and jobs:
        jobs[0] = dataclasses.replace(jobs[0], replaces=earlier_trials.to_overwrite(request, jobs))
    return jobs


def studies(options: Options, now: str) -> dict[int, str]:
    """Each study's experiment name. A name that ends in `study_<k>` is that study."""
    name = str(options.experiment_name)
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if not parts or ".." in parts:
        raise UsageError(f"--experiment_name={name} must name a folder inside --experiment_dir.")
    named_study = re.fullmatch(r"study_(\d+)", parts[-1])
    if named_study and options.num_studies:
        raise UsageError(f"--num_studies adds study_<k> itself. Take it out of the name {name}.")
    last = parts.pop() if named_study and len(parts) > 1 else None
    if options.append_timestamp:
        parts[-1] = _with_timestamp(parts, options, now)
    if options.num_studies:
        return {k: "/".join([*parts, f"study_{k}"]) for k in range(options.num_studies)}
    return {int(named_study[1]) if named_study else 0: "/".join(filter(None, [*parts, last]))}


def _with_timestamp(parts: list[str], options: Options, now: str) -> str:
    """The time now or, to resume, that of the latest such run."""
    pattern = re.escape(parts[-1]) + r"_\d{4}(-\d\d){5}"
    parent = Folder.at("/".join([options.experiment_dir.rstrip("/"), *parts[:-1]]))
    earlier = [name for name in parent.names() if re.fullmatch(pattern, name)]
    if earlier and options.resume_last_run:
        return max(earlier)
    return f"{parts[-1]}_{now}"


def _check_folder(job: Job) -> None:
    if job.options.overwrite or reservation.is_unused(job.folder):
        return
    if not job.options.resume_last_run:
        raise UsageError(
            f"{job.folder} exists already. Add --resume_last_run to continue it or --overwrite to "
            "replace it, or choose another --experiment_name."
        )
    if not ownership.attempts(job.folder):
        raise UsageError(f"can't resume {job.folder}: timetrial didn't write it.")


def _choose_seed(requests: Sequence[Request], jobs: Sequence[Job]) -> int:
    """One for all requests, to pair their trials. Never one that chose their point or target."""
    options, is_calibration = requests[0].options, requests[0].is_calibration
    own = (job.folder for job in jobs if options.resume_last_run)
    resumed, given = next(_stored_seeds(own), None), options.rng_seed
    if given is None and resumed is not None:
        return resumed
    if given is None:
        given = _shared_or_drawn_seed(requests[0], jobs)
    seed = seeds.derive(given, "calibration") if is_calibration else given
    spent = {seed for request in requests for seed in _tuning_seeds(request)}
    while seed in spent:
        seed = seeds.derive(seed, "fresh")
    if resumed in (given, seeds.derive(given, "fresh")):
        return resumed
    if seed != given and not is_calibration:
        console.say(f"The seed {given} chose this point, so a fresh one judges it: {seed}.")
    return seed


def _shared_or_drawn_seed(request: Request, jobs: Sequence[Job]) -> int:
    """Trials that join a sweep take the seed of those that are in it."""
    options = request.options
    joined = [] if options.overwrite and not request.is_slice else jobs
    folders = {job.workload_folder.path: job.workload_folder for job in joined}
    earlier = (trial for each in folders.values() for trial in reservation.trials(each).values())
    if (seed := next(_stored_seeds(earlier), None)) is not None:
        return seed
    if request.is_slice and request.space and (request.space.dimensions or options.same_seed):
        console.warn(
            "without one --rng_seed, slices that start together each draw their own seed, and "
            "sample from their own sequence."
        )
    return secrets.randbelow(2**31)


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
    return _stored_seeds(one.folder for each in folders for one in trial_folders.under(each, 1))


def _stored_seeds(trials: Iterable[Folder]) -> Iterator[int]:
    for trial in trials:
        # The note comes first, as it is removed once there is a record.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError, KeyError):
            yield trial.read_json(reservation.FILE_NAME)["rng_seed"]
            continue
        with contextlib.suppress(UsageError):  # Another program's.
            if provenance := documents.read_provenance(trial):
                yield provenance["seed"]["rng_seed"]
