"""Sends what the loop reports to the terminal, the trial's files and its checkpoints."""

import contextlib
import dataclasses
import fnmatch
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from timetrial.common import metrics, strict_json
from timetrial.common.errors import UsageError
from timetrial.runners.base import console
from timetrial.runners.base.progress import Progress
from timetrial.runners.checkpoints import store
from timetrial.runners.checkpoints.codec import Unsavable
from timetrial.runners.checkpoints.store import Writer
from timetrial.runners.records import dashboards, documents, reservation
from timetrial.runners.records.measurements import Measurements, Row
from timetrial.runners.records.ownership import Claim, Superseded, storage_errors
from timetrial.runners.trials import resuming
from timetrial.runners.trials.setup import Setup
from timetrial.runners.trials.snapshot import RunnerState, Snapshots

_TRACED_STEPS = 5


@dataclasses.dataclass
class TrialRecorder:
    """Every rank has one, for its checkpoints and its trace. Only rank 0 writes the rest."""

    setup: Setup
    claim: Claim
    #: None for a trial without checkpoints.
    snapshots: Snapshots | None = None

    def __post_init__(self) -> None:
        options, ranks = self.setup.job.options, self.setup.backend.ranks
        self._checkpoints = Writer(self.claim, ranks, options.save_intermediate_checkpoints)
        self._bar = console.ProgressBar(self.setup.workload.task.family.unit, ranks.is_leader)
        self._measurements: Measurements | None = None
        self._tensorboard: dashboards.TensorBoard | None = None
        self._wandb: dashboards.WeightsAndBiases | None = None
        self._described: str | None = None
        self._saved_sources: set[str] = set()
        self._trace_is_wanted = options.traces
        self._trace: tempfile.TemporaryDirectory[str] | None = None
        self._trace_until = 0
        self._has_told_of_stalls = False

    def open(self, progress: Progress, saved: RunnerState | None = None) -> None:
        setup, options = self.setup, self.setup.job.options
        self._progress = progress
        if not setup.backend.ranks.is_leader:
            return
        with self._writing():
            self._remove_leftovers()
            documents.write_start(self.claim, options, setup.provenance)
            self._describe()
            self.claim.folder.remove(reservation.FILE_NAME)
            segments, sizes = (saved.segments, saved.segment_bytes) if saved else ({}, {})
            log = Measurements(self.claim, setup.eval_columns, segments, progress.evals, sizes)
            self._measurements = log
            if dashboards.has_tensorboard():
                step = saved.progress.step if saved else 0
                self._tensorboard = dashboards.TensorBoard(self.claim, step, log.rows_from(step))
        if options.use_wandb:
            name = setup.job.experiment
            self._wandb = dashboards.WeightsAndBiases(self.claim, name, setup.provenance)

    def _describe(self) -> None:
        """Keeps the record of a running trial true, since it is all that a kill leaves."""
        setup, folder, attempt = self.setup, self.claim.folder, self.claim.attempt
        for reason in setup.update_provenance():
            self._progress.mark_non_standard(reason)
        record = documents.meta_data(setup.workload, setup.provenance, self._progress.non_standard)
        if (text := strict_json.dumps(record)) != self._described:
            with self._writing():
                folder.write_bytes(f"meta_data_{attempt}.json", text.encode())
                sources = setup.sources.contents | setup.workload_sources
                for name in sorted(sources.keys() - self._saved_sources):
                    folder.write_bytes(f"source_{attempt}/{name}", sources[name])
            self._described, self._saved_sources = text, set(sources)

    def after_step(self, progress: Progress) -> bool:
        setup = self.setup
        self._checkpoints.check()
        is_full = setup.metrics.end_step(progress.step)
        if self._bar.is_stale():
            loss = setup.metrics.finished_loss()
            if loss is None and progress.evals:
                loss = progress.evals[-1]["train/loss"]
            tokens = progress.batches_drawn * setup.tokens_per_batch
            used = setup.rules.share_used(progress, setup.tokens_per_batch)
            self._bar.show(progress.step, loss, tokens, progress.training_sec, used)
        if progress.step == setup.workload.step_hint + 1 and setup.backend.ranks.is_leader:
            console.warn(
                f"the run has outlasted the step hint of {setup.workload.step_hint:,}, which most "
                "schedules are planned for. Some climb again past it."
            )
        seconds = (progress.data_stall_sec, progress.training_sec)
        if not self._has_told_of_stalls and metrics.is_data_bound(*seconds):
            self._has_told_of_stalls = True
            setup.warn(f"so far, {console.stall_notice(*seconds)}")
        return is_full or progress.step == self._trace_until

    def flush(self, progress: Progress) -> None:
        if self.setup.backend.ranks.is_leader:
            self._describe()
        self._write(self.setup.metrics.take())
        if self._trace_is_wanted:
            self._trace_is_wanted, self._trace_until = False, progress.step + _TRACED_STEPS
            self._trace = tempfile.TemporaryDirectory(prefix="timetrial-trace-")
            self.setup.backend.start_trace(Path(self._trace.name))
        elif progress.step >= self._trace_until:
            self._end_trace()

    def add_eval(self, row: Row) -> None:
        if self.setup.backend.ranks.is_leader:
            self._describe()
            self._write(self.setup.metrics.take())
            self._write([row], is_eval=True)
            console.say(console.eval_line(row, self.setup.job.task.metric))

    def save(self, progress: Progress) -> None:
        if self.snapshots is None:
            return
        setup, files, problem = self.setup, {}, ""
        log = self._measurements
        segments, sizes = (log.segments, log.sizes) if log else ({}, {})
        progress.hyperparameters_read = sorted(setup.algorithm.point.read)
        conditions = resuming.conditions(setup.provenance)
        try:
            runner = RunnerState(progress, setup.clock.totals(), segments, conditions, sizes)
            files = self.snapshots.capture(runner)
        except Unsavable as what:
            problem = (
                f"{what}, can't be saved in a checkpoint. Hold it in an object with state_dict() "
                "and load_state_dict(), or pass --nosave_checkpoints."
            )
        if not (problem := max(setup.backend.ranks.gather(problem))):
            self._checkpoints.start(progress.step, files)
        elif progress.step <= 1:
            raise UsageError(problem)
        elif setup.backend.ranks.is_leader:  # Stopping now would throw the training away.
            console.warn(f"step {progress.step:,} has no checkpoint: {problem}")

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        if self.setup.backend.ranks.is_leader:
            with self._writing():
                self.claim.folder.write_bytes(name, strict_json.dumps(content, None).encode())

    def finish(self) -> None:
        """Waits for what is still being written."""
        self._end_trace()
        self.setup.clock.switch("checkpoint")
        self._checkpoints.wait()
        self.setup.clock.switch("logging")

    def salvage(self) -> None:
        """After a failure, keeps the rows and the checkpoint that were on their way.

        Only for a lone process: with several ranks, both waits could last for ever.
        """
        with contextlib.suppress(Exception):
            self.setup.backend.drain()
            self._write(self.setup.metrics.take())
        with contextlib.suppress(Exception):
            self._checkpoints.wait()

    def close(self, result: dict[str, Any]) -> None:
        """Writes result.json, last of the files. Only then does it wait for W&B."""
        self._bar.close()
        if not self.setup.backend.ranks.is_leader:
            return
        try:
            with self._writing():
                self._close_logs(still_owner=True)
                self.claim.folder.write_json(documents.RESULT, result)
        except Superseded:
            self._close_logs(still_owner=False)
            raise
        finally:
            if self._wandb is not None:
                self._wandb.finish(failed=result.get("error") is not None)

    def _remove_leftovers(self) -> None:
        """Of writes that a kill cut short."""
        trial = self.claim.folder
        store.keep_only(trial, store.committed(trial), self.claim.check)
        for folder in (trial, trial / "log") if trial.is_disk else ():
            for name in fnmatch.filter(folder.names(), ".*.partial"):
                folder.remove(name)

    def _close_logs(self, still_owner: bool) -> None:
        tensorboard, self._tensorboard = self._tensorboard, None
        if tensorboard is not None:
            tensorboard.close(still_owner)
        if self._measurements is not None:
            self._measurements.close(assemble=still_owner)

    def _write(self, rows: Sequence[Row], is_eval: bool = False) -> None:
        if rows and self._measurements is not None:
            with self._writing():
                self._measurements.write(rows, is_eval)
                for dashboard in (self._tensorboard, self._wandb):
                    if dashboard is not None:
                        dashboard.write(rows)

    def _end_trace(self) -> None:
        scratch, self._trace = self._trace, None
        if scratch is not None:
            with scratch:
                trace = self.setup.backend.stop_trace(Path(scratch.name))
                name = f"trace_rank{self.setup.backend.ranks.rank}.json.gz"
                with self._writing():
                    self.claim.folder.write_bytes(name, trace.read_bytes())

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        self.claim.check()
        advice = "Put that right, then add --resume_last_run."
        with storage_errors(f"can't write to {self.claim.folder}", advice):
            yield
