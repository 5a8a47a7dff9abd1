"""Runs a paper in rounds: all the trials that the results so far call for, until none is left."""

import collections
import contextlib
import dataclasses
import statistics
from collections.abc import Iterable, Iterator, Sequence

from timetrial.common import processes, tables
from timetrial.common.errors import CommandError, UsageError
from timetrial.runners.base import console
from timetrial.runners.base.job import Job
from timetrial.runners.paper.cells import Cell
from timetrial.runners.plugins.plugin_files import Sources
from timetrial.runners.sweeps import earlier_trials
from timetrial.runners.sweeps.sweep import Sweep
from timetrial.runners.trials import trial
from timetrial.scoring.paper_report.inputs import described


def run(cells: Sequence[Cell]) -> Sweep:
    """Returns the sweep, which has the failures and any signal."""
    with contextlib.closing(Sweep(has_rounds=True)) as sweep:
        while not sweep.stop.signal and (jobs := _pending(cells)):
            left = sum(cell.most_left() for cell in cells)
            console.say(f"\nRunning {len(jobs):,} of at most {left:,} more trials.")
            sweep.run(jobs)
            for plugin, digest in {job.plugin_path: job.plugin_digest for job in jobs}.items():
                Sources(plugin).check_unedited(digest)  # Its trials' refusals are no results.
            cells[0].failed.update(job.folder.path for job, _ in sweep.failures)
    return sweep


def _pending(cells: Sequence[Cell]) -> list[Job]:
    """One seed runs for every cell before the next, so that a machine's drift favours none."""
    jobs = _distinct(job for cell in cells for job in cell.jobs() if cell.is_pending(job))
    return sorted(jobs, key=lambda job: job.study)


def _distinct(jobs: Iterable[Job]) -> list[Job]:
    """Two optimizers of one plug-in may share a trial."""
    return list({job.folder.path: job for job in jobs}.values())


def check(cells: Sequence[Cell]) -> None:
    """Refuses now what a trial would refuse later, and finished trials that had other data."""
    finished = _distinct(job for cell in cells for job in cell.jobs() if cell.result(job))
    # A user's workload needs a process to tell its data, in which one trial answers for all.
    vouching = {job.task.name: job for job in finished if job.task.file}
    earlier_trials.mark_finished([job for job in finished if not job.task.file])
    if jobs := [*vouching.values(), *_distinct(_samples(cells))]:
        console.say("Checking the workloads, the plug-ins and their hyperparameters.")
        processes.call(_rehearse, jobs, name="the check")


def _samples(cells: Sequence[Cell]) -> Iterator[Job]:
    """A trial for each setting, for each optimizer on each workload, and for each choice that
    isn't a number."""
    seen: set[object] = set()
    for cell in cells:
        for job in filter(cell.is_pending, cell.jobs()):
            choices = (item for item in (job.point or {}).items() if isinstance(item[1], str))
            name = cell.optimizer.name
            traits = {id(cell.setting), (name, job.task.name), *((name, *c) for c in choices)}
            if not traits <= seen:
                seen |= traits
                yield job


def _rehearse(jobs: Sequence[Job]) -> None:
    """In one process, which loads the framework once."""
    console.keep_quiet()
    for job in jobs:
        try:
            trial.run(dataclasses.replace(job, is_rehearsal=True))
        except CommandError as error:
            name = job.options.submission_path
            raise UsageError(f"{name} on {job.task.name}: {error}") from None


def progress(cells: Sequence[Cell]) -> str:
    """A row for each cell, and the time left at the pace of the finished trials."""
    rows, seconds = [], collections.defaultdict[int, list[float]](list)
    lefts = [cell.most_left() for cell in cells]
    for cell, left in zip(cells, lefts, strict=True):
        results = [result for job in cell.jobs() if (result := cell.result(job))]
        seconds[id(cell.setting)] += [result["wall_time_sec"] for result in results]
        stage = "tuning" if cell.tuning().pending else "confirming" if left else "done"
        rows.append(
            {"workload": cell.job.task.name, "setting": described("", cell.setting.varied)}
            | {"optimizer": cell.optimizer.label, "stage": stage}
            | {"finished": f"{len(results):,}", "left, at most": f"{left:,}"}
        )
    every = [each for own in seconds.values() for each in own]
    left = sum(lefts)
    summary = f"{len(every):,} trials are finished, and at most {left:,} are left."
    if every and left:
        paces = (statistics.mean(seconds[id(cell.setting)] or every) for cell in cells)
        total = sum(count * pace for count, pace in zip(lefts, paces, strict=True))
        minutes = total / 60 / cells[0].job.options.parallel_trials
        time = f"{minutes / 60:,.1f} hours" if minutes >= 120 else f"{minutes:,.1f} minutes"
        summary += f" At the pace so far, they would take {time}."
    return f"{tables.columns(rows, left=4 if cells[0].setting.varied else 3)}\n\n{summary}"
