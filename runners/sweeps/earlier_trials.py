"""The trials that a sweep finds in its folders: those to skip, and those to overwrite."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.datasets.examples import Data
from timetrial.runners.base.job import Job
from timetrial.runners.plugins.plugin_files import Sources
from timetrial.runners.records import documents, ownership, reservation
from timetrial.runners.sweeps import entries, search_space
from timetrial.runners.sweeps.request import Request
from timetrial.runners.trials import resuming, rules

#: What these come to is known only once the plug-in and the framework are loaded.
_MUST_BE_AS_GIVEN = ("batch_size", "torch_compile")
_OF_ONE_SWEEP = ("tuning_search_space", "hparams", "grid", "rng_seed")


def mark_finished(jobs: list[Job]) -> list[Job]:
    """Tells which of a resumed sweep's trials are finished, without a process for each.

    Whatever is in doubt is left to the trial's own process. Another experiment is refused.
    """
    opened: dict[str, Data] = {}
    vouched_for: set[tuple[object, ...]] = set()

    @functools.cache
    def sources(plugin: Path) -> dict[str, bytes]:
        return Sources(plugin).contents

    def is_finished(job: Job) -> bool:
        result = documents.read_result(job.folder)
        if result is None or not _has_same_inputs(
            job, result["preemption_count"], sources(job.plugin_path)
        ):
            return False
        before, options, name = result["provenance"], job.options, job.task.name
        fingerprint, revision = before["data"]["fingerprint"], before["data"].get("revision", 1)
        if job.task.file:
            # Its data and model may load a framework, so one trial's process checks for its like.
            built = (before["data"].get("checksum"), before.get("model_structure"))
            problem = (name, options.framework, fingerprint, *built)
            if problem not in vouched_for:
                vouched_for.add(problem)
                return False
        else:
            try:
                opened[name] = opened.get(name) or job.open_data()
            except UsageError:
                if options.in_group:
                    return False
                raise
            fingerprint = opened[name].of_revision(revision).fingerprint
        execution = dataclasses.asdict(options.execution)
        hint = job.task.step_hint or before["workload"]["step_hint"]
        now = before | {
            "workload": job.task.record() | {"step_hint": hint},
            "data": {"fingerprint": fingerprint},
            "precision": {"mode": options.precision or job.task.reference_precision},
            "execution": before["execution"] | execution,
            "rules": rules.in_force(job.task, options).record(),
            "seed": job.seed_record,
            "hyperparameters": job.point,
        }
        return resuming.finished_result(job.folder, now, options.max_global_steps) is not None

    return [dataclasses.replace(job, is_finished=is_finished(job)) for job in jobs]


def _has_same_inputs(job: Job, attempt: int, sources: dict[str, bytes]) -> bool:
    try:
        flags = job.folder.read_json(f"flags_{attempt}.json")
        saved = {name: job.folder.read_bytes(f"source_{attempt}/{name}") for name in sources}
    except (FileNotFoundError, ValueError):
        return False
    names = (*_MUST_BE_AS_GIVEN, *["data_dir"] * bool(job.task.file))
    return saved == sources and all(flags.get(name) == getattr(job.options, name) for name in names)


def to_overwrite(request: Request, jobs: Sequence[Job]) -> tuple[str, ...]:
    """The old sweep's best points and trials, within --experiment_dir. `jobs` are the request's.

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
        for name in (f"{place}/best.json", f"{place}/best_{job.task.name}.json"):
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
