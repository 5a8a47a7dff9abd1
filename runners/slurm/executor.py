"""Queues trials and waits for them. The queue and the folders are its only state, so the same
command finds its jobs again."""

import collections
import contextlib
import dataclasses
import functools
import os
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from timetrial.common import interrupts, patching, processes, strict_json
from timetrial.common.errors import CommandError, UsageError, require
from timetrial.common.storage import Folder
from timetrial.datasets import host
from timetrial.runners.base import console
from timetrial.runners.base.job import Job
from timetrial.runners.base.options import Options
from timetrial.runners.plugins.plugin_files import Sources
from timetrial.runners.records import documents, ownership, plans, reservation
from timetrial.runners.records.plans import Plan
from timetrial.runners.slurm import allocation, queue
from timetrial.runners.slurm.batch import Batch
from timetrial.runners.trials import rehearsal, rules
from timetrial.workloads import source_file

MOST_LOSSES = 3
_FIRST_POLL_SEC, _LAST_POLL_SEC, _TICK_SEC = 1.0, 30.0, 0.1

#: A plan, and a trial's index in it.
_Place = tuple[Plan, int]


def check(jobs: Sequence[Job]) -> list[Path]:
    """Refuses now what a job would refuse, and converts the data. Returns the plug-ins' files."""
    options = jobs[0].options
    _submitit()
    queue.check_request(allocation.sbatch_options(options))
    console.say("Checking the workloads, the plug-ins and their hyperparameters.")
    given = [*rehearsal.samples(jobs)], allocation.devices(options)
    return processes.call(rehearsal.rehearse_for_cluster, *given, name="the check")


class Executor:
    """Of one command. All its jobs get each source file as it was when it was first read."""

    def __init__(self, options: Options, stop: interrupts.StopRequest) -> None:
        self._options, self._stop = options, stop
        self._top, self._home = Folder.at(options.experiment_dir), allocation.log_home(options)
        self._cancellation = plans.last_cancellation(self._top)
        self._sources: dict[str, bytes] = {}
        self._frozen: set[object] = set()
        self._has_checked = False
        #: The largest array that is worth trying.
        self._room = sys.maxsize

    def run(self, jobs: Sequence[Job]) -> list[tuple[Job, Exception]]:
        """Returns the failures, once all jobs have ended or the command is to stop."""
        self._failures: list[tuple[Job, Exception]] = []
        self._jobs = {plans.place_of(job): job for job in jobs}
        self._followed: dict[str, _Place] = {}
        self._losses, self._missing_since = collections.Counter[str](), dict[str, float]()
        for job in jobs:
            self._freeze(job)
        self._attach(is_first=True)
        self._prepare([job for at, job in self._jobs.items() if at not in self._followed])
        with interrupts.handled_by(self._stop):
            self._wait()
        if self._stop.signal and self._followed and not self._is_cancelled():
            console.say(
                "The jobs go on, and the same command attaches to them again. To end them: "
                f"timetrial cancel {shlex.quote(str(self._top))}"
            )
        return self._failures

    def _attach(self, is_first: bool = False) -> list[str]:
        """Follows the trials that have a job already. Returns the ids of all active arrays."""
        known = plans.read(self._top)
        entries = queue.entries(known)
        self._count = max((plan.number for plan in known), default=0)
        for plan in (plan for plan in known if plan.logs):
            for index, at in enumerate(plan.trials):
                entry, job = entries.get((plan.name, index)), self._jobs.get(at)
                is_active = entry is not None and entry.is_active
                if is_first and is_active and self._options.overwrite and at in self._replaced:
                    raise UsageError(
                        f"{self._top / at} has a job in the queue. Drop --overwrite to attach to "
                        "it, or end it first with `timetrial cancel`."
                    )
                if job is None or at in self._followed or job.options.overwrite:
                    continue
                is_same = plan.digests[index] == _digest(job)
                if is_active and not is_same:
                    raise UsageError(
                        f"{job.folder} is queued with other settings. Use the same ones, choose "
                        "another --experiment_name, or end its job with `timetrial cancel`."
                    )
                if is_active or (is_same and _batch(plan).has_succeeded(index, job.folder)):
                    self._followed[at] = plan, index
        return sorted({e.job_id.partition("_")[0] for e in entries.values() if e.is_active})

    @functools.cached_property
    def _replaced(self) -> set[str]:
        return {*self._jobs, *(name for job in self._jobs.values() for name in job.replaces)}

    def _prepare(self, jobs: Sequence[Job]) -> None:
        if jobs and not self._has_checked:  # Later, the files may not be those that the jobs run.
            for file in check(jobs):
                self._sources.setdefault(os.path.realpath(file), file.read_bytes())
            self._has_checked = True
        for job in jobs:
            reservation.remove_replaced(job)
        for job in jobs:
            if job.options.overwrite:
                reservation.empty(job.folder)
            if not job.folder.names():  # It holds the seed, for a command that attaches.
                reservation.write(job)
            options = dataclasses.replace(job.options, overwrite=False, resume_last_run=True)
            self._jobs[plans.place_of(job)] = dataclasses.replace(job, options=options, replaces=())

    def _freeze(self, job: Job) -> None:
        found: dict[Path, bytes] = {}
        if job.plugin_path not in self._frozen:
            sources = Sources(job.plugin_path)
            sources.check_unedited(job.plugin_digest)
            found |= zip(sources.files, sources.contents.values(), strict=True)
        if (file := job.task.file) and file not in self._frozen:
            found |= source_file.unedited_files(file)
        self._frozen |= {job.plugin_path, file}
        for path, content in found.items():
            self._sources.setdefault(os.path.realpath(path), content)

    def _wait(self) -> None:
        pause_sec, shown = _FIRST_POLL_SEC, ""
        while self._jobs and not self._stop.signal:
            before = len(self._jobs)
            try:
                if len(self._followed) < len(self._jobs):
                    self._submit()
                line = self._poll()
            except queue.Unanswered as error:  # The jobs go on without their controller.
                line = f"Waiting for Slurm: {error}"
            if line != shown and self._jobs and not self._stop.signal:
                console.say(shown := line)
            is_still = len(self._jobs) == before
            pause_sec = min(1.1 * pause_sec, _LAST_POLL_SEC) if is_still else pause_sec / 2 + 0.5
            until = time.monotonic() + pause_sec
            while self._jobs and not self._stop.signal and time.monotonic() < until:
                time.sleep(_TICK_SEC)

    def _submit(self) -> None:
        """As many as the cluster takes now. Another command may be doing the same."""
        with ownership.storage_errors(f"can't write to {self._home}"):
            self._home.mkdir(parents=True, exist_ok=True)
        with host.locked(self._home / "lock"):
            active, size = self._attach(), min(queue.largest_array(), self._room)
            left = [job for at, job in self._jobs.items() if at not in self._followed]
            while left and size and not (self._stop.signal or self._is_cancelled()):
                if array := self._submit_array(left[:size], after=active):
                    active, left = [array], left[size:]
                else:
                    size = min(size, len(left)) // 2
            self._room = max(2 * size, 1)

    def _submit_array(self, jobs: Sequence[Job], after: Sequence[str]) -> str | None:
        """Returns its id, or None if the cluster takes no more jobs for now."""
        submitit = _submitit()
        from timetrial.runners.slurm import node

        options, self._count = self._options, self._count + 1
        plan = plans.new(jobs, digests=[*map(_digest, jobs)], number=self._count)
        plan = dataclasses.replace(plan, logs=str(self._home / plan.name))
        batch, asked = _batch(plan), allocation.sbatch_options(options)
        if options.slurm_max_jobs and after:  # An array's limit holds only within it.
            earlier = ":".join(("afterany", *after))
            asked["dependency"] = ",".join(
                filter(None, (str(asked.get("dependency", "")), earlier))
            )
        with ownership.storage_errors(f"can't write to {self._home}"):
            batch.write(jobs, self._sources)
        plans.write(self._top, plan)  # First, so that no job is ever unaccounted for.
        # The shell opens the log, since sbatch misreads a path with quotes in it.
        job_id = "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}" if jobs[1:] else "${SLURM_JOB_ID}"
        log = f"{shlex.quote(str(batch.path))}/{job_id}_0_log.out"
        # -P: a file in the working folder must not shadow a module.
        executor = submitit.SlurmExecutor(batch.path, python=f"{shlex.quote(sys.executable)} -P")
        executor.update_parameters(
            job_name=plan.name,
            wckey=None,
            array_parallelism=options.slurm_max_jobs or len(jobs),
            setup=[f"exec >>{log} 2>&1", *(options.slurm_setup or "").splitlines()],
            stderr_to_stdout=True,
            srun_args=["--cpu-bind=none", f"--cpus-per-task={asked['cpus-per-task']}"],
            additional_parameters=asked | {"output": os.devnull},
        )
        try:
            kept = allocation.kept_variables(options)
            with submitit.helpers.clean_env(), patching.environment(kept):
                queued = executor.map_array(functools.partial(node.run, batch), range(len(jobs)))
        except submitit.core.utils.FailedJobError as error:
            if not queue.is_full(str(error)):  # If the cause was a time-out, the array may exist.
                raise CommandError(f"sbatch failed: {' '.join(str(error).split())}") from None
            plans.remove(self._top, plan)
            shutil.rmtree(batch.path)
            return None
        self._followed |= {at: (plan, index) for index, at in enumerate(plan.trials)}
        array = queued[0].job_id.partition("_")[0]
        console.say(f"Queued {len(jobs):,} as job {array}. The logs are in {batch.path}.")
        return array

    def _poll(self) -> str:
        """Settles the trials whose jobs have ended, and returns a line on the others."""
        entries = queue.entries({plan.name: plan for plan, _ in self._followed.values()}.values())
        if self._is_cancelled():
            console.say("The sweep was cancelled.")
            self._stop.signal = signal.SIGTERM
        states = collections.Counter[str]()
        for at, (plan, index) in list(self._followed.items()) if not self._stop.signal else ():
            entry = entries.get((plan.name, index))
            if entry and entry.is_active:
                states["queued" if entry.state == "PENDING" else "running"] += 1
            else:
                self._settle(at, _batch(plan), index, entry)
        states["waiting for room in the queue"] = len(self._jobs) - len(self._followed)
        return f"Jobs: {', '.join(f'{n:,} {state}' for state, n in (+states).items()) or 'ending'}."

    def _settle(self, at: str, batch: Batch, index: int, entry: queue.Entry | None) -> None:
        job, state = self._jobs[at], entry.state if entry else "UNKNOWN"
        if batch.has_succeeded(index, job.folder):
            result = documents.read_result(job.folder) or {}
            console.say(console.summary(result, job.task.family.unit, str(job.folder)))
        elif state == "CANCELLED":
            console.say(f"The job of {job.folder} was cancelled, so this command stops.")
            self._stop.signal = signal.SIGTERM
        elif state in queue.LOST and self._losses[at] < MOST_LOSSES:
            self._losses[at] += 1
            del self._followed[at]
            return
        elif (
            state in ("COMPLETED", "UNKNOWN")
            and not batch.has_failed(index)
            and self._may_still_appear(at)
        ):
            return
        else:
            failure = CommandError(explain(batch.logs().get(index), state))
            self._failures.append((job, failure))
            console.warn(f"{job.folder}: {failure}")
        del self._jobs[at], self._followed[at]

    def _may_still_appear(self, at: str) -> bool:
        since = self._missing_since.setdefault(at, time.monotonic())
        return time.monotonic() - since < ownership.CACHE_SEC

    def _is_cancelled(self) -> bool:
        note = plans.last_cancellation(self._top)
        if note is None or note == self._cancellation:
            return False
        return note["place"] == "." or any(plans.is_within(at, note["place"]) for at in self._jobs)


def explain(log: Path | None, state: str) -> str:
    """Why a job left its trial without a result."""
    ending = "left the queue" if state == "UNKNOWN" else f"ended as {state}"
    if log is None:
        return f"its job {ending}, and wrote no log. Do the nodes see its logs' folder?"
    causes = [""]
    with contextlib.suppress(OSError):
        causes += processes.tail(log)[0]
    return f"its job {ending}{causes[-1] and ': '}{causes[-1].rstrip('.')}. Its log is {log}"


def _submitit() -> Any:
    """By default, importing it closes every logging handler that the process has."""
    with patching.environment({"SUBMITIT_LOG_LEVEL": "NOCONFIG"}):
        return require("submitit", extra="slurm")


def _batch(plan: Plan) -> Batch:
    return Batch(Path(str(plan.logs)))


def _digest(job: Job) -> str:
    """Of what a resume would refuse to change. It doesn't cover the plug-in's source."""
    options, record = job.options, job.task.record()
    record["file"] = job.task.file and job.task.file.path
    asked = (options.submission_path, options.batch_size, options.max_global_steps)
    in_force = rules.in_force(job.task, options).record()
    execution = dataclasses.asdict(options.execution)
    return strict_json.digest([record, *asked, in_force, execution, job.seed_record, job.point])
