"""Runs a paper in rounds: all the trials that the results so far call for, until none is left."""

import collections
import contextlib
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from timetrial.common import processes, tables
from timetrial.runners.base import console
from timetrial.runners.base.job import Job
from timetrial.runners.paper.cells import Cell
from timetrial.runners.plugins.plugin_files import Sources
from timetrial.runners.records import documents
from timetrial.runners.slurm import executor
from timetrial.runners.sweeps import earlier_trials
from timetrial.runners.sweeps.sweep import Sweep
from timetrial.runners.trials import rehearsal
from timetrial.scoring.paper_report.inputs import described


def run(cells: Sequence[Cell]) -> Sweep:
    """Returns the sweep, which has the failures and any signal."""
    with contextlib.closing(Sweep(has_rounds=True)) as sweep:
        while not sweep.stop.signal and (jobs := _pending(cells)):
            left = sum(cell.most_left() for cell in cells)
            console.say(f"\nRunning {len(jobs):,} of at most {left:,} more trials.")
            sweep.run(jobs)
            local = (job for job in jobs if job.options.executor == "local")
            for plugin, digest in {job.plugin_path: job.plugin_digest for job in local}.items():
                Sources(plugin).check_unedited(digest)  # Its trials' refusals are no results.
            cells[0].failed.update(job.folder.path for job, _ in sweep.failures)
            _check_hardware(cells)
    return sweep


def _check_hardware(cells: Sequence[Cell]) -> None:
    """Or a faster node would choose the best point."""
    results = collections.defaultdict[str, list[dict[str, Any]]](list)
    for cell in (cell for cell in cells if cell.paper.metric == "seconds"):
        name = described(cell.job.task.name, cell.setting.varied)
        results[name] += filter(None, map(cell.result, cell.jobs()))
    for name, own in results.items():
        documents.check_same_hardware(own, f"the trials of {name}")


def _pending(cells: Sequence[Cell]) -> list[Job]:
    """One seed runs for every cell before the next, so that a machine's drift favours none."""
    jobs = _distinct(job for cell in cells for job in cell.jobs() if cell.is_pending(job))
    return sorted(jobs, key=lambda job: job.study)


def _distinct(jobs: Iterable[Job]) -> list[Job]:
    """Two optimizers of one plug-in may share a trial."""
    return list({job.folder.path: job for job in jobs}.values())


def check(cells: Sequence[Cell], is_dry_run: bool) -> None:
    """Refuses now what a trial would refuse later, and finished trials that had other data."""
    finished = _distinct(job for cell in cells for job in cell.jobs() if cell.result(job))
    # A user's workload needs a process to tell its data, in which one trial answers for all.
    vouching = {job.task.name: job for job in finished if job.task.file}
    earlier_trials.mark_finished([job for job in finished if not job.task.file])
    pending = [*rehearsal.samples(_pending(cells))]
    _check_hardware(cells)
    if cells[0].job.options.executor == "slurm":
        if is_dry_run and pending:  # Otherwise the executor does this as it queues them.
            executor.check(pending)
    elif jobs := [*vouching.values(), *pending]:
        console.say("Checking the workloads, the plug-ins and their hyperparameters.")
        processes.call(rehearsal.rehearse, jobs, name="the check")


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
        options = cells[0].job.options
        minutes = total / 60 / (options.slurm_max_jobs or options.parallel_trials)
        time = f"{minutes / 60:,.1f} hours" if minutes >= 120 else f"{minutes:,.1f} minutes"
        summary += f" At the pace so far, they would take {time}."
    return f"{tables.columns(rows, left=4 if cells[0].setting.varied else 3)}\n\n{summary}"
