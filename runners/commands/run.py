"""`timetrial run`, and `timetrial.run` for Python."""

import contextlib
import dataclasses
import itertools
import signal
from collections.abc import Callable, Mapping
from typing import Any

from timetrial.common.errors import CommandError, UsageError
from timetrial.common.storage import Folder
from timetrial.runners.backends import session
from timetrial.runners.base import console
from timetrial.runners.base.job import Job
from timetrial.runners.commands import run_flags
from timetrial.runners.sweeps import request, scheduling, sweep
from timetrial.runners.sweeps.request import Request


def main(argv: list[str]) -> int:
    return sweep.run(*request.requests_of(run_flags.parse(argv, console.say)))


def run(
    *,
    hparams: Mapping[str, Any] | None = None,
    on_eval: Callable[[dict[str, Any]], object] | None = None,
    **flags: Any,
) -> Any:
    """Does what `timetrial run` does, with each trial in a new process.

    A call with `hparams` alone adds one trial to its experiment, so that the calls of an outside
    tuner score as one entry. Without an `rng_seed`, it takes that of the experiment's first trial.
    Any other call without an `experiment_name` gets a new experiment.

    Args:
        hparams: fixed hyperparameters. Without these, a `grid` or a search space, the plug-in
            tunes itself.
        on_eval: called in this process, off the clock, with each eval's row and its trial's
            `folder`. If it returns True the trial stops. If it raises, the call does too, once
            the trial has stopped and left its record.
        **flags: those of `timetrial run`. `grid` may be a dict, and a list may be a Python list.

    Returns:
        The trial's `result.json` as a dict, with its `folder`, or for several trials a list.

    Raises:
        timetrial.Error: for a mistake in the call, or if its only trial fails.
    """
    has_space = bool(flags.get("grid") or flags.get("tuning_search_space"))
    is_one_point = hparams is not None and not has_space
    defaults = {"same_seed": is_one_point}
    given = defaults | {k: v for k, v in (flags | {"hparams": hparams}).items() if v is not None}
    options = run_flags.parse(run_flags.as_argv(given), console.say)
    if on_eval and options.executor == "slurm":
        raise UsageError("on_eval can't follow a trial on a cluster. Drop it, or the executor.")
    if is_one_point and not flags.get("resume_last_run"):  # On a cluster too, it adds a trial.
        options = dataclasses.replace(options, resume_last_run=False)
    if session.is_one_of_several(options):
        raise UsageError("timetrial.run is for one process. Launch `timetrial run` for several.")
    requests = request.requests_of(options)
    count = sum(each.count for each in requests)
    is_new = not (options.overwrite or options.resume_last_run)
    if is_new and is_one_point and count == 1:
        jobs = [scheduling.next_trial(requests[0])]
    else:
        requests = _in_new_folders(requests) if is_new and not options.experiment_name else requests
        jobs = scheduling.jobs_of(*requests)
    if not jobs:
        return []

    raised: list[BaseException] = []

    def ask(job: Job, row: dict[str, Any]) -> bool:
        try:
            return bool(raised or (on_eval and on_eval(row | {"folder": str(job.folder)})))
        except BaseException as error:
            raised.append(error)
            running.stop.signal = running.stop.signal or -1  # No further trial starts.
            return True

    running = sweep.Sweep(on_eval=ask if on_eval else None)
    with contextlib.closing(running):
        running.run(jobs)
    if raised:
        raise raised[0]
    if running.stop.signal:
        raise (
            KeyboardInterrupt
            if running.stop.signal == signal.SIGINT
            else SystemExit(128 + running.stop.signal)
        )
    results = [running.result(job) | {"folder": str(job.folder)} for job in jobs]
    if len(jobs) > 1 or jobs[0].options.in_group:
        running.end(tuple(requests), jobs)
        return results
    if running.failures:
        raise CommandError(
            f"{jobs[0].folder} failed: {results[0]['error'] or running.failures[0][1]}"
        )
    return results[0]


def _in_new_folders(requests: list[Request]) -> list[Request]:
    """`adamw_fp32`, or else `adamw_fp32_2` and so on."""
    taken = set(Folder.at(requests[0].options.experiment_dir).names())
    endings = ("" if number == 1 else f"_{number}" for number in itertools.count(1))
    names = [str(each.options.experiment_name) for each in requests]
    ending = next(e for e in endings if taken.isdisjoint(name + e for name in names))
    return [
        dataclasses.replace(
            each, options=dataclasses.replace(each.options, experiment_name=name + ending)
        )
        for each, name in zip(requests, names, strict=True)
    ]
