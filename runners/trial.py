"""One trial from start to end: set up, take the folder, resume, loop, and write the result."""

import contextlib
import dataclasses
import threading
from typing import Any

from timetrial.common.errors import CommandError, UsageError
from timetrial.datasets.shards import Dataset
from timetrial.runners import console, interrupts, workload_data
from timetrial.runners.backends import session
from timetrial.runners.backends.interface import Backend
from timetrial.runners.backends.peers import Peers
from timetrial.runners.checkpoints import store
from timetrial.runners.checkpoints.snapshot import Snapshots
from timetrial.runners.clock import Clock
from timetrial.runners.job import Job, Outcome
from timetrial.runners.loop import Loop
from timetrial.runners.progress import Progress
from timetrial.runners.records import dashboards, documents, ownership, resuming
from timetrial.runners.records.recorder import TrialRecorder
from timetrial.runners.trial_setup import Setup, explaining_pmap


def run(job: Job, clock: Clock | None = None) -> Outcome:
    clock = clock or Clock()
    # Bad data is refused before a framework loads, unless there are peers who must hear of it.
    alone = not session.is_one_of_several(job.options)
    dataset = workload_data.open_for(job.definition, job.data_location) if alone else None
    with session.open_backend(job.options) as backend:
        return run_on(backend, job, clock, dataset)


def run_on(backend: Backend, job: Job, clock: Clock, dataset: Dataset | None = None) -> Outcome:
    peers = backend.peers
    console.show_plugin_logs(peers.is_leader)
    dataset = dataset or workload_data.open_for(job.definition, job.data_location)
    setup = Setup(job, backend, clock, dataset)
    if finished := peers.from_leader(lambda: _finished_result(setup)):
        outcome = Outcome(finished)
    else:
        _start_algorithm(setup)
        with contextlib.closing(setup.algorithm.queue):
            outcome = _Attempt(setup).run()
    if peers.is_leader:
        console.say(console.summary(outcome.result, str(job.folder)))
    return outcome


def _finished_result(setup: Setup) -> dict[str, Any] | None:
    """The result of a trial that needs no more work."""
    job, name = setup.job, f"{setup.job.experiment}/{setup.job.folder.name}"
    if job.options.use_wandb:
        dashboards.check_wandb_login()
    if job.options.resume_last_run:
        result = resuming.finished_result(
            job.folder, setup.provenance, job.options.max_global_steps
        )
        if result:
            console.say(f"{name} has finished already, and is skipped.")
            return result
    console.say(console.heading(name, setup.provenance))
    return None


def _start_algorithm(setup: Setup) -> None:
    """A plug-in that fails here leaves a record too, so that a score counts the miss."""
    try:
        setup.start_algorithm()
    except CommandError:
        raise
    except Exception as error:
        folder = setup.job.folder
        with contextlib.suppress(Exception):  # The plug-in's error is the one to report.
            if setup.backend.peers.is_leader and not folder.names():
                progress = Progress(non_standard=setup.non_standard)
                recorder = TrialRecorder(setup, ownership.claim(folder, 0))
                recorder.open(progress, {})
                reason = f"{type(error).__name__}: {error}"
                recorder.close(_result(setup, progress, 0, "failed", reason))
        raise


def _take_folder(job: Job, peers: Peers) -> ownership.Claim:
    def take() -> ownership.Claim:
        with ownership.storage_errors(f"can't write to {job.folder}", error_type=UsageError):
            if job.options.overwrite:
                job.workload_folder.remove(job.folder.name)
            attempt = ownership.attempts(job.folder) if job.options.resume_last_run else 0
        return ownership.claim(job.folder, attempt)

    # Each host may have the folder under a path of its own.
    claim = dataclasses.replace(peers.from_leader(take), folder=job.folder)
    if not peers.is_leader and (job.options.save_checkpoints or job.options.traces):
        claim.wait_until_visible()
    return claim


def _result(
    setup: Setup, progress: Progress, attempt: int, status: str, error: str | None
) -> dict[str, Any]:
    return documents.result(status, progress, setup.clock.totals(), setup.tokens_per_batch) | {
        "peak_memory_bytes": setup.backend.peak_memory_bytes(),
        "preemption_count": attempt,
        "error": error,
        "provenance": setup.provenance,
    }


class _Attempt:
    """One process's stretch of a trial."""

    def __init__(self, setup: Setup) -> None:
        self._setup, options = setup, setup.job.options
        self._progress, self._segments = Progress(), dict[str, int]()
        self._closing = threading.Lock()
        self._result: dict[str, Any] | None = None
        snapshots = None
        if options.save_checkpoints or options.resume_last_run:
            snapshots = Snapshots(setup.algorithm, setup.backend)
            # Restored first: if that is refused, the folder is as it was and its owner goes on.
            if options.resume_last_run:
                self._restore(snapshots)
        for reason in setup.non_standard:
            self._progress.mark_non_standard(reason)
        self._claim = _take_folder(setup.job, setup.backend.peers)
        self._recorder = TrialRecorder(
            setup, self._claim, snapshots if options.save_checkpoints else None
        )

    def _restore(self, snapshots: Snapshots) -> None:
        setup, peers = self._setup, self._setup.backend.peers
        files = store.read_newest(setup.job.folder, peers)
        if files is None:
            message = "There is no checkpoint yet, so the trial starts from step 0."
        else:
            saved = snapshots.restore(files)
            self._progress, self._segments = saved.progress, saved.segments
            setup.clock.add(saved.time_buckets_sec)
            setup.metrics.take()  # What the plug-in logs as it starts is in the log already.
            for what in resuming.changes(saved.conditions, resuming.conditions(setup.provenance)):
                self._progress.mark_non_standard(f"the {what} changed during the trial")
            message = (
                f"Resuming at step {saved.progress.step:,}, {saved.progress.training_sec:,.2f} s."
            )
        if peers.is_leader:
            console.say(message)

    def run(self) -> Outcome:
        setup = self._setup
        loop = Loop(
            setup.algorithm,
            setup.backend,
            setup.evaluator,
            self._recorder,
            setup.rules,
            setup.clock,
            self._progress,
            setup.tokens_per_batch,
            max_steps=setup.job.options.max_global_steps,
            preemption_count=self._claim.attempt,
        )
        setup.backend.peers.on_abort = lambda reason: self._close("failed", reason)
        with interrupts.handled_by(loop.stop_request):
            try:
                self._recorder.open(self._progress, self._segments)
                status = self._run_loop(loop)
                self._recorder.finish()
            except BaseException as error:
                self._fail(error)
                raise
            result = self._close(status)
        return Outcome(result, loop.signal)

    def _run_loop(self, loop: Loop) -> str:
        try:
            return loop.run()
        except Exception:
            # A pmap plug-in fails in its first step. A later error has another cause.
            with explaining_pmap(self._setup.plugin.files if self._progress.step == 0 else ()):
                raise

    def _fail(self, error: BaseException) -> None:
        self._setup.clock.switch("logging")
        if self._setup.backend.peers.size == 1:
            self._recorder.salvage()
        status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        with contextlib.suppress(CommandError):  # The first error is the one to report.
            self._close(status, f"{type(error).__name__}: {error}")

    def _close(self, status: str, error: str | None = None) -> dict[str, Any]:
        with self._closing:  # Another rank's failure arrives on another thread.
            if self._result is None:  # The first cause stands.
                result = _result(self._setup, self._progress, self._claim.attempt, status, error)
                self._recorder.close(result)
                self._result = result
        return self._result
