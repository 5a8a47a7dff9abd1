"""Runs a command's trials one after another."""

import contextlib
import dataclasses
import functools

from timetrial.common import interrupts, processes
from timetrial.runners.backends import session
from timetrial.runners.base import console
from timetrial.runners.base.clock import Clock
from timetrial.runners.base.job import Job, Outcome
from timetrial.runners.base.ranks import Ranks
from timetrial.runners.plugins import plugin_source
from timetrial.runners.records import reservation
from timetrial.runners.sweeps import scheduling
from timetrial.runners.sweeps.scheduling import Request
from timetrial.runners.trials import mishaps, trial
from timetrial.workloads import families


def run(request: Request) -> int:
    """Returns the exit status. A miss is a result, so only a failure or a signal is non-zero."""
    stop = interrupts.StopRequest()
    has_others = session.is_one_of_several(request.options)
    if not request.trials:  # This slice is past the last listed point.
        return 0
    if len(request.trials) * (request.options.num_studies or 1) == 1:
        outcome = (
            _run_only_trial(request) if has_others else trial.run(scheduling.jobs_of(request)[0])
        )
        return 128 + outcome.signal if outcome.signal else 0
    # So that a trial inherits no module state, compiled code or memory from the one before.
    apart = functools.partial(processes.call, name="the trial's process", stop=stop)
    # JAX can join a cluster only once in a process.
    jobs, leads = apart(_jobs_apart, request) if has_others else (scheduling.jobs_of(request), True)
    failed = []
    for job in jobs:
        if stop.signal:
            break
        try:
            with reservation.held(job) if leads else contextlib.nullcontext():
                stop.signal = apart(trial.run, job).signal or stop.signal
        except (processes.ChildFailed, mishaps.TrialFailed) as failure:
            if has_others:  # The other ranks have exited, and the launcher must know.
                raise
            if not stop.signal:
                failed.append(job)
                console.warn(f"{job.folder}: {failure}")
    if failed and not stop.signal:
        console.warn(f"{len(failed)} of {len(jobs)} trials failed. --resume_last_run retries them.")
    return 128 + stop.signal if stop.signal else int(bool(failed))


def _run_only_trial(request: Request) -> Outcome:
    clock = Clock()
    with session.open_backend(request.options) as backend:
        return trial.run_on(backend, _jobs_from_leader(request, backend.ranks)[0], clock)


def _jobs_apart(request: Request) -> tuple[list[Job], bool]:
    with session.open_backend(request.options) as backend:
        return _jobs_from_leader(request, backend.ranks), backend.ranks.is_leader


def _jobs_from_leader(request: Request, ranks: Ranks) -> list[Job]:
    jobs = ranks.from_leader(lambda: scheduling.jobs_of(request))
    # Each host has its own flags, such as --process_id, and may have its own paths.
    options = request.options
    plugin_path = plugin_source.locate(options.submission_path, options.framework)
    location = families.task_for(request.definition).locate(options.data_dir)
    return [
        dataclasses.replace(job, options=options, plugin_path=plugin_path, data_location=location)
        for job in jobs
    ]
