"""Tries a few of many trials up to their first step, so that a mistake costs no training."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from timetrial.common.errors import CommandError, UsageError
from timetrial.runners.base import console
from timetrial.runners.base.job import Job
from timetrial.runners.plugins import loading
from timetrial.runners.trials import trial
from timetrial.workloads import registry

#: A login node has the memory for a pass of a model up to this size.
MOST_PARAMETERS_ON_LOGIN_NODE = 5 * 10**8


def samples(jobs: Iterable[Job]) -> Iterator[Job]:
    """A trial for each setting, for each plug-in on each workload with each set of
    hyperparameters, for each batch size, and for each choice that isn't a number."""
    seen: set[object] = set()
    for job in jobs:
        point, plugin = job.point or {}, job.plugin_path
        traits = {
            (repr(job.task.record()), job.options.execution, job.batch_size),
            (plugin, job.task.name, job.options.execution, *sorted(point)),
            *((plugin, *item) for item in point.items() if isinstance(item[1], str)),
        }
        if not traits <= seen:
            seen |= traits
            yield job


def rehearse(jobs: Sequence[Job]) -> list[Path]:
    """In one child process, which loads the framework once. Returns the plug-ins' files."""
    console.keep_quiet()
    return [file for job in jobs for file in _rehearsed(job).get("files", ())]


def rehearse_for_cluster(jobs: Sequence[Job], devices: int) -> list[Path]:
    """The same on the CPU, for jobs that will have that many devices. It converts their data."""
    console.keep_quiet()
    os.environ.update(CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu")
    files = []
    for job in jobs:
        options = dataclasses.replace(
            job.options, resume_last_run=False, torch_compile=False, sharding="data"
        )
        job = dataclasses.replace(job, options=options)
        workload = registry.build(job.task, options.framework, options.execution, job.open_data())
        if workload.parameter_count <= MOST_PARAMETERS_ON_LOGIN_NODE:
            found = _rehearsed(job)
            size, own = found["batch_size"], found["files"]
        else:
            plugin = loading.load(job.plugin_path, options.framework)
            size, own = plugin.batch_size(workload, job.batch_size, console.warn), plugin.files
        loading.check_divides(size, devices)
        files += own
    return files


def _rehearsed(job: Job) -> dict[str, Any]:
    try:
        return trial.run(dataclasses.replace(job, is_rehearsal=True)).result
    except CommandError as error:
        raise UsageError(f"{job.options.submission_path} on {job.task.name}: {error}") from None
