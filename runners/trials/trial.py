"""One trial from start to end: set it up, and skip it or make an attempt at it."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Collection
from typing import Any, NoReturn

from timetrial.common import interrupts, processes
from timetrial.common.errors import CommandError, UsageError
from timetrial.common.trial_folders import DIAGNOSTICS
from timetrial.datasets.examples import Data
from timetrial.runners.backends import session
from timetrial.runners.backends.interface import Backend
from timetrial.runners.base import console
from timetrial.runners.base.clock import Clock
from timetrial.runners.base.job import Job, Outcome
from timetrial.runners.base.progress import Progress
from timetrial.runners.base.ranks import Ranks
from timetrial.runners.plugins import compat
from timetrial.runners.records import dashboards, documents, ownership, reservation
from timetrial.runners.trials import (
    divergence,
    errors,
    libraries,
    other_devices,
    resuming,
    reuse,
    snapshot,
    watchdog,
)
from timetrial.runners.trials.diagnostics import Diagnostics
from timetrial.runners.trials.loop import Loop
from timetrial.runners.trials.recorder import TrialRecorder
from timetrial.runners.trials.setup import Setup
from timetrial.runners.trials.snapshot import RunnerState, Snapshots


def run(job: Job, clock: Clock | None = None, shelf: reuse.Shelf | None = None) -> Outcome:
    clock = clock or Clock()
    alone = not session.is_one_of_several(job.options)
    with reservation.held(job) if alone else contextlib.nullcontext():
        # Bad data is refused before a framework loads, unless other ranks must hear of it
        # or opening it may load one.
        data = job.open_data() if alone and not job.task.file else None
        with session.open_backend(job.options) as backend:
            return run_on(backend, job, clock, data, shelf)


def run_on(
    backend: Backend,
    job: Job,
    clock: Clock,
    data: Data | None = None,
    shelf: reuse.Shelf | None = None,
) -> Outcome:
    ranks, task = backend.ranks, job.task
    console.show_plugin_logs(ranks.is_leader)
    libraries.watch()
    with (
        reservation.held(job) if ranks.is_leader else contextlib.nullcontext(),
        errors.explained(),
    ):
        data = data or job.open_data()
        if shelf:
            shelf.begin()
        setup = Setup(job, backend, clock, data, shelf=shelf)
        if finished := ranks.from_leader(lambda: _finished_result(setup)):
            outcome = Outcome(finished)
        else:
            with contextlib.closing(setup.workers):
                _start_algorithm(setup)
                with contextlib.closing(setup.algorithm.queue):
                    if job.is_rehearsal:
                        setup.sources.refresh()
                        return Outcome(
                            {"batch_size": setup.batch_size, "files": setup.sources.files}
                        )
                    outcome = Attempt(setup).run()
    if shelf:
        modules = [module.__name__ for module in setup.sources.modules().values()]
        packages = setup.provenance["submission"]["packages"]
        shelf.end(setup.referee.is_touched(), packages, modules)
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


def _start_algorithm(setup: Setup) -> None:
    """A plug-in that fails here leaves a record too, so that a score can tell why."""
    try:
        setup.start_algorithm()
    except CommandError:
        raise
    except (Exception, SystemExit) as error:
        folder = setup.job.folder
        is_no_trial = compat.explain_missing(error) or setup.job.is_rehearsal
        with contextlib.suppress(Exception):  # The plug-in's error is the one to report.
            if setup.backend.ranks.is_leader and reservation.is_unused(folder) and not is_no_trial:
                progress = Progress(non_standard=setup.non_standard)
                recorder = TrialRecorder(setup, ownership.claim(folder, 0))
                recorder.open(progress)
                recorder.close(_result(setup, progress, 0, "failed", errors.reason(error)))
        setup.backend.explain(error)
        raise


class Attempt:
    """One process's stretch of a trial: resume, take the folder, loop, and write the result.

    It stands between the loop and the recorder, which it opens when it is first needed.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup, options = setup, setup.job.options
        self._closing = threading.Lock()
        self._result: dict[str, Any] | None = None
        self._recorder: TrialRecorder | None = None
        self._snapshots, self._saved, self._is_edited = None, None, False
        self._complained: set[str] = set()
        if options.save_checkpoints or options.resume_last_run:
            self._snapshots = Snapshots(setup.algorithm, setup.backend, setup.sources)
            self._checkpoints = other_devices.Checkpoints(setup, self._snapshots)
            # Restored first: if that is refused, the folder is as it was and its owner goes on.
            if options.resume_last_run:
                self._saved, self._is_edited = _restore(setup, self._snapshots, self._checkpoints)
        self._progress = dataclasses.replace(self._saved.progress) if self._saved else Progress()
        for reason in setup.non_standard:
            self._progress.mark_non_standard(reason)
        self._diagnostics = Diagnostics(setup, self._progress)
        self._last_sound_checkpoint: dict[str, bytes] | None = None
        self._loop = Loop(
            setup.algorithm,
            setup.backend,
            setup.evaluator,
            self,
            setup.rules,
            setup.clock,
            self._progress,
            setup.tokens_per_batch,
            max_steps=options.max_global_steps,
            referee=setup.referee,
        )

    def run(self) -> Outcome:
        setup, loop = self._setup, self._loop
        setup.backend.ranks.on_abort = lambda reason: (
            self._recorder and self._close("failed", reason)
        )
        limits = (setup.rules.time_limit_sec, setup.job.options.grace_sec)
        with interrupts.handled_by(loop.stop_request):
            try:
                # Only a step shows whether an edited plug-in can use the saved state. An eval that
                # is due comes first, and its row must be written.
                if not self._is_edited or loop.eval_is_due():
                    self._open()
                with watchdog.watching(setup.clock, self._progress, *limits, self._give_up):
                    status = loop.run()
                self._open().finish()
                if status == "diverged":
                    self._explain_divergence()
            except BaseException as error:
                self._fail(error)
                setup.backend.explain(error)
                errors.explain_cast(error, setup.backend, setup.algorithm)
                raise
            result = self._close(status)
        return Outcome(result, loop.signal)

    def after_step(self, progress: Progress) -> bool:
        is_measured = self._diagnostics.after_step(progress)
        return self._recorder is None or self._recorder.after_step(progress) or is_measured

    def flush(self, progress: Progress) -> None:
        self._open().flush(progress)
        if self._diagnostics.observe(progress, self._loop.may_step_again()):
            self._open().write_json(DIAGNOSTICS, self._diagnostics.document())

    def add_eval(self, row: dict[str, Any]) -> None:
        self._open().add_eval(row)
        self._complain_of(self._setup.algorithm.point.never_named)
        if self._setup.job.reports_evals:
            self._progress.stopped_by_caller = processes.ask_parent(dict(row))

    def save(self, progress: Progress) -> None:
        if progress.diverged and self._snapshots:  # The new checkpoint may replace it.
            self._open().finish()
            with contextlib.suppress(CommandError):
                self._last_sound_checkpoint = self._checkpoints.newest()
        self._open().save(progress)

    def _explain_divergence(self) -> None:
        checkpoint, stop = self._last_sound_checkpoint, self._loop.stop_request
        initial = self._diagnostics.first_weight_sizes()
        with self._setup.backend.uncounted_memory():
            found = divergence.find(self._setup, self._progress, initial, checkpoint, stop)
        self._diagnostics.divergence = found
        self._open().write_json(DIAGNOSTICS, self._diagnostics.document())

    def _open(self) -> TrialRecorder:
        if self._recorder is None:
            setup = self._setup
            claim = _take_folder(setup.job, setup.backend.ranks)
            self._loop.preemption_count = claim.attempt
            snapshots = self._snapshots if setup.job.options.save_checkpoints else None
            self._recorder = TrialRecorder(setup, claim, snapshots)
            self._recorder.open(self._progress, self._saved)
        return self._recorder

    def _complain_of(self, find_unread: Callable[[Collection[bytes]], list[str]]) -> list[str]:
        """Returns the hyperparameters that no rank has read, and warns once of each."""
        setup = self._setup
        by_rank = setup.backend.ranks.gather(find_unread(setup.sources.contents.values()))
        unread = [name for name in by_rank[0] if all(name in names for names in by_rank)]
        for name in (name for name in unread if name not in self._complained):
            setup.warn(setup.algorithm.point.complaint(name))
        self._complained.update(unread)
        return unread

    def _give_up(self, hung: watchdog.Hung) -> NoReturn:
        self._setup.clock.switch("logging")
        with contextlib.suppress(CommandError):
            if self._recorder is not None:
                self._close("interrupted" if hung.signal else "out_of_time", str(hung))
        self._setup.backend.ranks.abort(hung, session.report)

    def _fail(self, error: BaseException) -> None:
        self._setup.clock.switch("logging")
        if self._recorder is None:
            is_unexplained = isinstance(error, Exception) and not isinstance(error, CommandError)
            if self._is_edited and is_unexplained:
                cause = errors.in_brief(error)
                raise _misfit(self._setup, f"its step raised {cause}") from error
            return
        if self._setup.backend.ranks.size == 1:
            self._recorder.salvage()
        status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        with contextlib.suppress(CommandError):  # The first error is the one to report.
            self._close(status, errors.reason(error))

    def _close(self, status: str, error: str | None = None) -> dict[str, Any]:
        is_over = error is None and status != "interrupted"
        unread = self._complain_of(self._setup.algorithm.point.unread) if is_over else []
        with self._closing:  # Another rank's failure arrives on another thread.
            if self._result is None:  # The first cause stands.
                for name in unread:
                    self._progress.mark_non_standard(f"the hyperparameter {name} was never read")
                recorder = self._open()
                result = _result(self._setup, self._progress, recorder.claim.attempt, status, error)
                result |= self._diagnostics.summary()
                recorder.close(result)
                self._result = result
        return self._result


def _take_folder(job: Job, ranks: Ranks) -> ownership.Claim:
    def take() -> ownership.Claim:
        with ownership.storage_errors(f"can't write to {job.folder}", error_type=UsageError):
            if job.options.overwrite:
                reservation.remove_replaced(job)
                reservation.write(job)  # So that a kill from here on still leaves the trial.
                reservation.empty(job.folder, but=reservation.FILE_NAME)
            attempt = ownership.attempts(job.folder) if job.options.resume_last_run else 0
        return ownership.claim(job.folder, attempt)

    # Each host may have the folder under a path of its own.
    claim = dataclasses.replace(ranks.from_leader(take), folder=job.folder)
    if not ranks.is_leader and (job.options.save_checkpoints or job.options.traces):
        claim.wait_until_visible()
    return claim


def _result(
    setup: Setup, progress: Progress, attempt: int, status: str, error: str | None
) -> dict[str, Any]:
    totals, task = setup.clock.totals(), setup.job.task
    return documents.result(status, progress, totals, setup.tokens_per_batch, task) | {
        "peak_memory_bytes": None if setup.has_used_process else setup.backend.peak_memory_bytes(),
        "preemption_count": attempt,
        "error": error,
        "provenance": setup.provenance,
    }


def _restore(
    setup: Setup, snapshots: Snapshots, checkpoints: other_devices.Checkpoints
) -> tuple[RunnerState | None, bool]:
    """Loads the newest checkpoint. Returns its state or None, and whether the plug-in is edited."""
    ranks = setup.backend.ranks
    say = console.say if ranks.is_leader else lambda message: None
    files = checkpoints.newest()
    if files is None:
        say("There is no checkpoint yet, so the trial starts from step 0.")
        return None, False
    before = snapshot.read_runner_state(files).conditions
    setup.update_provenance()
    changed = resuming.changes(before, resuming.conditions(setup.provenance))
    is_edited = any(ranks.gather(resuming.is_edited(changed)))
    if checkpoints.moved_from:
        checkpoints.check_initial_state(files)
        changed = [what for what in changed if what not in other_devices.HARDWARE]
    elif is_edited and (difference := max(ranks.gather(snapshots.misfit(files) or ""))):
        raise _misfit(setup, difference)

    saved = snapshots.restore(files)
    progress = saved.progress
    setup.clock.add(saved.time_buckets_sec)
    setup.metrics.take()  # What the plug-in logs as it starts is in the log already.
    setup.earlier = before
    setup.algorithm.point.read.update(progress.hyperparameters_read)
    setup.referee.note_stop()
    say(f"Resuming at step {progress.step:,}, {progress.training_sec:,.2f} s.")
    if checkpoints.moved_from:
        checkpoints.after_restoring(files, progress)
    for what in changed:
        progress.mark_non_standard(f"the {what} changed during the trial")
    for part in dict.fromkeys(part for lost in ranks.gather(saved.lost) for part in lost):
        if progress.mark_non_standard(reason := f"a resume didn't restore {part}"):
            setup.warn(f"{reason}. The run is marked non-standard: see docs/checkpoints.md.")
    if is_edited:
        setup.warn(
            "the settings saved in the optimizer state, such as a learning rate, win over the "
            "edited plug-in's. To use the new ones, start again with --overwrite."
        )
    return saved, is_edited


def _misfit(setup: Setup, why: str) -> UsageError:
    return UsageError(
        f"can't resume {setup.job.folder}: its saved state doesn't fit the edited plug-in: {why}.\n"
        "Go back to the plug-in in its source_<n> folder, or start again with --overwrite."
    )
