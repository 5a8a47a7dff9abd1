"""Runs a command's trials, each in a process of its own."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import queue
import threading
from collections.abc import Callable
from typing import Any

from timetrial.common import interrupts, processes
from timetrial.common.errors import CommandError, UsageError
from timetrial.runners.backends import session
from timetrial.runners.base import console
from timetrial.runners.base.clock import Clock
from timetrial.runners.base.job import Job, Outcome
from timetrial.runners.base.ranks import Ranks
from timetrial.runners.plugins import plugin_source
from timetrial.runners.records import documents, plans, reservation
from timetrial.runners.slurm.executor import Executor
from timetrial.runners.sweeps import report, scheduling, shares, worker
from timetrial.runners.sweeps.request import Request
from timetrial.runners.trials import errors, trial

#: Gets a trial and an eval's row, and returns whether the trial is to stop.
OnEval = Callable[[Job, dict[str, Any]], bool]


def run(*requests: Request) -> int:
    """Returns the exit status. A miss is a result, so only a failure or a signal is non-zero."""
    has_others = session.is_one_of_several(requests[0].options)
    if has_others and requests[0].options.parallel_trials > 1:
        raise UsageError("--parallel_trials is for one process. Drop it, or the launcher.")
    count = sum(request.count for request in requests)
    if count == 0:  # This slice is past the last listed point.
        return 0
    if count == 1 and requests[0].options.executor == "local":
        outcome = (
            _run_only(requests) if has_others else trial.run(_alone(scheduling.jobs_of(*requests)))
        )
        return 128 + outcome.signal if outcome.signal else 0
    sweep = Sweep(has_others)
    if has_others:  # JAX can join a cluster only once in a process.
        jobs, sweep.leads = processes.call(_jobs_apart, requests, name=worker.NAME, stop=sweep.stop)
    else:
        jobs = scheduling.jobs_of(*requests)
    with contextlib.closing(sweep):
        sweep.run(jobs)
    return sweep.end(requests, jobs)


@dataclasses.dataclass
class Sweep:
    """Hands trials to workers, which last until it is closed."""

    has_others: bool = False
    on_eval: OnEval | None = None
    #: More calls of `run` may follow, so even a lone trial gets only its share of the machine.
    has_rounds: bool = False
    #: Whether this is rank 0's.
    leads: bool = True
    stop: interrupts.StopRequest = dataclasses.field(default_factory=interrupts.StopRequest)
    failures: list[tuple[Job, Exception]] = dataclasses.field(default_factory=list)
    #: The `_group`s whose old sweeps were to be replaced, and stay, as no new trial could start.
    kept: set[tuple[str | None, str]] = dataclasses.field(default_factory=set)
    _workers: list[worker.Worker] = dataclasses.field(default_factory=list)
    _cluster: Executor | None = None

    def run(self, jobs: list[Job]) -> None:
        left = [job for job in jobs if not job.is_finished]
        if self.leads and len(left) < len(jobs):
            console.say(
                f"{len(jobs) - len(left):,} of {len(jobs):,} trials are finished, and skipped."
            )
        options = jobs[0].options
        if options.executor == "slurm" and left:
            self._cluster = self._cluster or Executor(options, self.stop)
            self.failures += self._cluster.run(left)
        elif left:
            width = options.parallel_trials if len(jobs) > 1 or self.has_rounds else 1
            is_announced = self.leads and len(left) > 1
            with plans.announced(left) if is_announced else contextlib.nullcontext():
                self._run_here(left, width)

    def _run_here(self, left: list[Job], width: int) -> None:
        if not self._workers:
            self._workers = [*map(worker.Worker, shares.divide(width) if width > 1 else [None])]
        self._untold, self._lock = len(left) - 1, threading.Lock()
        if len(left) > 1:  # A lone trial replaces the old ones as it takes its folder.
            left = self._after_clearing(left)
        if width > 1:
            self._run_side_by_side(left)
            return
        for job in left:
            self._run_one(_alone([job]))

    def close(self) -> None:
        for each in self._workers:
            each.close()

    def result(self, job: Job) -> dict[str, Any]:
        if _group(job) in self.kept:
            return {"status": "failed", "error": None}
        return documents.result_or_failure(job.folder)

    def _after_clearing(self, jobs: list[Job]) -> list[Job]:
        """Removes the old sweeps, once a trial of each new one has shown that it can start."""
        replacing = [job for job in jobs if job.replaces]
        for first in replacing:
            count, own = len(self.failures), (job for job in jobs if _group(job) == _group(first))
            if any(self._run_one(dataclasses.replace(job, is_rehearsal=True)) for job in own):
                del self.failures[count:]  # They fail again as trials, and leave a record.
            elif not self.stop.signal:
                self.kept.add(_group(first))
                console.warn(f"no trial could start, so {first.workload_folder} is not replaced.")
        for first in replacing if self.leads and not self.stop.signal else ():
            if _group(first) not in self.kept:
                reservation.remove_replaced(first)
        return [dataclasses.replace(j, replaces=()) for j in jobs if _group(j) not in self.kept]

    def end(self, requests: tuple[Request, ...], jobs: list[Job]) -> int:
        if self.stop.signal:
            return 128 + self.stop.signal
        several = len({request.task.name for request in requests}) > 1
        groups = collections.defaultdict(list)
        for job in jobs:
            groups[_group(job)].append(job)
        for request in requests if self.leads else ():
            own = groups[request.options.experiment_name, request.task.name]
            name = f"best_{request.task.name}.json" if several else "best.json"
            report.rank_points(
                [job for job in own if _group(job) not in self.kept], request.space, name
            )
        if several and self.leads:
            failed = {job.folder.path for job, _ in self.failures}
            console.say(f"\n{report.workload_table(requests, groups, failed)}")
        if self.failures:
            console.warn(
                f"{len(self.failures)} of {len(jobs)} trials failed. "
                "--resume_last_run retries them."
            )
        lacks_data = any(
            r.count and not groups[r.options.experiment_name, r.task.name] for r in requests
        )
        return int(bool(self.failures) or lacks_data)

    def _run_side_by_side(self, jobs: list[Job]) -> None:
        free = queue.LifoQueue[worker.Worker]()  # The last to be used is warm.
        for each in self._workers:
            free.put(each)
        is_refused = threading.Event()

        def work(job: Job) -> None:
            own = free.get()
            try:
                if not is_refused.is_set():
                    self._run_one(job, own)
            except BaseException:
                is_refused.set()
                raise
            finally:
                free.put(own)

        with (
            processes.passing_signals_on(self.stop),
            concurrent.futures.ThreadPoolExecutor(len(self._workers)) as pool,
        ):
            futures = [pool.submit(work, job) for job in jobs]
        for future in futures:
            future.result()

    def _run_one(self, job: Job, own: worker.Worker | None = None) -> bool:
        """Returns whether it ran without failing."""
        if self.stop.signal:
            return False

        def answer(row: dict[str, Any]) -> bool:
            with self._lock:  # One call at a time.
                return self.on_eval is not None and self.on_eval(job, row)

        job = dataclasses.replace(job, reports_evals=self.on_eval is not None)
        try:
            with reservation.held(job) if self.leads else contextlib.nullcontext():
                outcome = (own or self._workers[0]).run(job, self.stop, answer)
        except CommandError as failure:
            # A refusal would meet the next trial too, and a launcher must know of a rank's end.
            is_own = isinstance(failure, processes.ChildFailed | errors.TrialFailed)
            if not job.options.in_group and (self.has_others or not is_own):
                raise
            if not self.stop.signal:
                self.failures.append((job, failure))
                console.warn(f"{job.folder}: {failure}")
            return False
        self.stop.signal = outcome.signal or self.stop.signal
        if job.is_rehearsal:
            return True
        with self._lock:
            if own:
                unit = job.task.family.unit
                console.say(console.summary(outcome.result, unit, str(job.folder)))
            if self._untold > 0 and self.leads and not self.stop.signal:
                report.forecast_disk_use(job, self._untold)
                self._untold = 0
        return True


def _group(job: Job) -> tuple[str | None, str]:
    """The same for the trials of one plug-in, mode and workload."""
    return job.options.experiment_name, job.task.name


def _alone(jobs: list[Job]) -> Job:
    """A trial that has the machine to itself needs no mark."""
    (job,) = jobs
    return dataclasses.replace(job, options=dataclasses.replace(job.options, parallel_trials=1))


def _run_only(requests: tuple[Request, ...]) -> Outcome:
    clock = Clock()
    with session.open_backend(requests[0].options) as backend:
        return trial.run_on(backend, _jobs_from_leader(requests, backend.ranks)[0], clock)


def _jobs_apart(requests: tuple[Request, ...]) -> tuple[list[Job], bool]:
    with session.open_backend(requests[0].options) as backend:
        return _jobs_from_leader(requests, backend.ranks), backend.ranks.is_leader


def _jobs_from_leader(requests: tuple[Request, ...], ranks: Ranks) -> list[Job]:
    def numbered() -> list[tuple[int, Job]]:
        options = [request.options for request in requests]
        return [(options.index(job.options), job) for job in scheduling.jobs_of(*requests)]

    def on_this_host(request: Request, job: Job) -> Job:
        """Each has its own flags, such as --process_id, and may have its own paths."""
        options, task = request.options, request.task
        if (file := job.task.file) and task.file:  # Its digest stays the leader's.
            file = dataclasses.replace(file, path=task.file.path)
        return dataclasses.replace(
            job,
            options=options,
            task=dataclasses.replace(job.task, file=file),
            plugin_path=plugin_source.locate(options.submission_path, options.framework),
            data_location=task.locate(options.data_dir),
        )

    return [on_this_host(requests[number], job) for number, job in ranks.from_leader(numbered)]
