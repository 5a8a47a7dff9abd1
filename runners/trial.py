"""One trial from start to end: set up, take the folder, resume, loop, and write the result."""

import contextlib
import threading
from typing import Any

from timetrial.common.errors import CommandError, UsageError
from timetrial.runners import console, interrupts, workload_data
from timetrial.runners.backends import session
from timetrial.runners.checkpoints import snapshot, store
from timetrial.runners.clock import Clock
from timetrial.runners.job import Job, Outcome
from timetrial.runners.loop import Loop
from timetrial.runners.progress import Progress
from timetrial.runners.records import dashboards, documents, ownership, resuming
from timetrial.runners.records.recorder import TrialRecorder
from timetrial.runners.trial_setup import Setup, explaining_pmap


def run(job: Job, session_number: int = 0, clock: Clock | None = None) -> Outcome:
    clock = clock or Clock()
    dataset = workload_data.open_for(job.definition, job.data_location)
    with session.open_backend(job.options, session_number) as backend:
        peers = backend.peers
        console.show_plugin_logs(peers.is_leader)
        setup = Setup(job, backend, clock, dataset)
        finished, changes = peers.from_leader(lambda: _inspect_folder(setup))
        if finished:
            outcome = Outcome(finished)
        else:
            setup.start_algorithm()
            with contextlib.closing(setup.algorithm.queue):
                outcome = _Attempt(setup, changes).run()
        if peers.is_leader:
            console.say(console.summary(outcome.result, str(job.folder)))
        return outcome


def _inspect_folder(setup: Setup) -> tuple[dict[str, Any] | None, list[str]]:
    """The result of a trial that needs no more work, and what has changed since it started."""
    job, folder = setup.job, setup.job.folder
    if job.options.use_wandb:
        dashboards.check_wandb_login()
    before = documents.read_provenance(folder) if job.options.resume_last_run else None
    changes = resuming.check_same_trial(before, setup.provenance, str(folder)) if before else []
    for what in changes:
        console.warn(f"the {what} changed since {folder} was started.")
    result = documents.read_result(folder) if before else None
    if result and resuming.is_finished(result, job.options.max_global_steps):
        console.say(f"{job.experiment}/{folder.name} has finished already, and is skipped.")
        return result, changes
    if result and result["status"] == "stopped" and not store.committed(folder):
        raise UsageError(f"{folder} has no checkpoint to go on from. --overwrite starts again.")
    console.say(console.heading(f"{job.experiment}/{folder.name}", setup.provenance))
    return None, changes


def _take_folder(job: Job) -> ownership.Claim:
    if job.options.overwrite:
        with ownership.storage_errors(f"can't remove {job.folder}", error_type=UsageError):
            job.workload_folder.remove(job.folder.name)
    attempt = ownership.attempts(job.folder) if job.options.resume_last_run else 0
    return ownership.claim(job.folder, attempt)


class _Attempt:
    """One process's stretch of a trial."""

    def __init__(self, setup: Setup, changes: list[str]) -> None:
        self._setup = setup
        self._progress, self._segments = Progress(), dict[str, int]()
        self._closing = threading.Lock()
        # Restored first: if that is refused, the folder is as it was and its owner goes on.
        if setup.job.options.resume_last_run:
            self._restore(changes)
        for reason in setup.non_standard:
            self._progress.mark_non_standard(reason)
        self._claim = setup.backend.peers.from_leader(lambda: _take_folder(setup.job))
        self._recorder = TrialRecorder(setup, self._claim)

    def _restore(self, changes: list[str]) -> None:
        setup, peers = self._setup, self._setup.backend.peers
        files = snapshot.read_newest(setup.job.folder, peers)
        if files is None:
            message = "There is no checkpoint yet, so the trial starts from step 0."
        else:
            saved = snapshot.restore(files, setup.algorithm, setup.backend)
            self._progress, self._segments = saved.progress, saved.segments
            setup.clock.add(saved.time_buckets_sec)
            for what in changes:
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
        setup = self._setup
        with self._closing:  # Another rank's failure arrives on another thread.
            buckets = setup.clock.totals()
            result = documents.result(status, self._progress, buckets, setup.tokens_per_batch) | {
                "peak_memory_bytes": setup.backend.peak_memory_bytes(),
                "preemption_count": self._claim.attempt,
                "error": error,
                "provenance": setup.provenance,
            }
            self._recorder.close(result)
        return result
