"""One trial from start to end: set it up, and skip it or make an attempt at it."""

import contextlib
from typing import Any

from timetrial.datasets.examples import Data
from timetrial.runners.backends import session
from timetrial.runners.backends.interface import Backend
from timetrial.runners.base import console
from timetrial.runners.base.clock import Clock
from timetrial.runners.base.job import Job, Outcome
from timetrial.runners.records import dashboards, reservation
from timetrial.runners.trials import attempt, errors, libraries, resuming
from timetrial.runners.trials.setup import Setup


def run(job: Job, clock: Clock | None = None) -> Outcome:
    clock = clock or Clock()
    alone = not session.is_one_of_several(job.options)
    with reservation.held(job) if alone else contextlib.nullcontext():
        # Bad data is refused before a framework loads, unless other ranks must hear of it
        # or opening it may load one.
        data = job.open_data() if alone and not job.task.file else None
        with session.open_backend(job.options) as backend:
            return run_on(backend, job, clock, data)


def run_on(backend: Backend, job: Job, clock: Clock, data: Data | None = None) -> Outcome:
    ranks, task = backend.ranks, job.task
    console.show_plugin_logs(ranks.is_leader)
    libraries.watch()
    with (
        reservation.held(job) if ranks.is_leader else contextlib.nullcontext(),
        errors.explained(),
    ):
        setup = Setup(job, backend, clock, data or job.open_data())
        if finished := ranks.from_leader(lambda: _finished_result(setup)):
            outcome = Outcome(finished)
        else:
            with contextlib.closing(setup.workers):
                attempt.start_algorithm(setup)
                with contextlib.closing(setup.algorithm.queue):
                    if job.is_rehearsal:
                        return Outcome({})
                    outcome = attempt.Attempt(setup).run()
    if ranks.is_leader:
        console.say(console.summary(outcome.result, task.family.unit, str(job.folder)))
    return outcome


def _finished_result(setup: Setup) -> dict[str, Any] | None:
    """The result of a trial that needs no more work."""
    job, name = setup.job, f"{setup.job.experiment}/{setup.job.folder.name}"
    if job.options.use_wandb:
        dashboards.check_wandb_login()
    if job.options.resume_last_run:
        result = resuming.finished_result(
            job.folder, setup.provenance, job.options.max_global_steps, job.same_plugin
        )
        if result:
            console.say(f"{name} has finished already, and is skipped.")
            return result
    if job.is_rehearsal:
        console.say(f"Trying {name} before its old sweep is removed.")
    else:
        console.say(console.heading(name, setup.provenance))
    return None
