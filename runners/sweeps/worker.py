"""A process that runs a sweep's trials one after another, and spares each its start-up.

On a CPU it loads the framework once, and each trial is a fork of it: a new process that has
compiled nothing. JAX trials that may share compiled code run in the worker itself.
"""

import contextlib
import functools
import gc
import sys
from collections.abc import Callable
from typing import Any

import psutil

from timetrial.common import interrupts, machine, processes
from timetrial.common.errors import CommandError
from timetrial.runners.backends import session
from timetrial.runners.base import console
from timetrial.runners.base.job import Job, Outcome
from timetrial.runners.records import dashboards
from timetrial.runners.sweeps.shares import Share
from timetrial.runners.trials import libraries, reuse, trial
from timetrial.workloads import families

NAME = "the trial's process"
# Compiled code is never freed, so a worker that keeps it must end in time.
_MOST_TRIALS, _MOST_MEMORY_SHARE = 200, 0.25


class Worker:
    def __init__(self, share: Share | None = None) -> None:
        self.share = share
        self._child = processes.Child(NAME)
        self._kind: object = None

    def run(self, job: Job, stop: interrupts.StopRequest, answer: Callable[[Any], Any]) -> Outcome:
        way = _way_to_run(job)
        if self._kind != (way, job.options.framework):
            self.close()
        self._kind, goes_on = (way, job.options.framework), False
        try:
            outcome, goes_on = self._child.call(
                _serve, way, job, self.share, stop=stop, answer=answer
            )
        finally:
            if not goes_on:
                self.close()
        return outcome

    def close(self) -> None:
        self._child.close()


_Way = Callable[[Job], tuple[Outcome, bool]]


def _way_to_run(job: Job) -> _Way:
    options = job.options
    if session.is_one_of_several(options):
        return _once
    if options.framework == "jax" and options.reuse_compile_cache and not options.use_wandb:
        return _sharing_code
    return _in_a_fork if _can_fork() else _once


def _can_fork() -> bool:
    """A library may open a GPU as it is imported, and a fork of that process can't use it."""
    with contextlib.suppress(CommandError):  # The trial reports a broken driver.
        return sys.platform == "linux" and not (machine.count_gpus() or machine.may_have_tpu())
    return False


def _serve(way: _Way, job: Job, share: Share | None) -> tuple[Outcome, bool]:
    """In the worker's process. Returns also whether that can take another trial."""
    if share:
        share.take()
        console.keep_quiet()  # The lines of several trials would mix.
    return way(job)


def _once(job: Job) -> tuple[Outcome, bool]:
    return trial.run(job), False


def _in_a_fork(job: Job) -> tuple[Outcome, bool]:
    _preload(job.options.framework)
    with contextlib.closing(processes.Child(NAME, forked=True)) as fork:
        stop = interrupts.StopRequest()
        return fork.call(trial.run, job, stop=stop, answer=processes.ask_parent), True


def _sharing_code(job: Job) -> tuple[Outcome, bool]:
    _preload("jax")
    shelf = _shelf()
    outcome = trial.run(job, shelf=shelf)
    gc.collect()  # The trial's arrays, and any file that its plug-in left open.
    memory = psutil.Process().memory_percent() / 100 * job.options.parallel_trials
    return outcome, shelf.is_clean and shelf.trials < _MOST_TRIALS and memory < _MOST_MEMORY_SHARE


_shelf = functools.cache(reuse.Shelf)


@functools.cache
def _preload(framework: str) -> None:
    """Only what a trial does before its clock starts, and none of a user's code."""
    libraries.watch()
    session.import_backend(framework).preload()
    families.built_in()
    dashboards.preload()
    libraries.preload(f"timetrial.submissions.{framework}_recipe")
    gc.freeze()  # Or each fork's collector would copy every page of these.
