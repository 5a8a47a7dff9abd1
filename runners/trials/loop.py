"""The timed loop: when to step, evaluate, save and stop. It knows no framework."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from timetrial.common.errors import UsageError
from timetrial.common.interrupts import StopRequest
from timetrial.runners.backends.interface import Backend
from timetrial.runners.base import console
from timetrial.runners.base.clock import Clock
from timetrial.runners.base.progress import Progress
from timetrial.runners.plugins.algorithm import Algorithm, train_state
from timetrial.runners.trials import cadence
from timetrial.runners.trials.checks import precision_check
from timetrial.runners.trials.checks.referee import Referee
from timetrial.runners.trials.rules import Rules

_LONGEST_REST_STEPS = 250


class Recorder(Protocol):
    """Where the loop sends what happens. Only `after_step` is called on the clock."""

    def after_step(self, progress: Progress) -> bool:
        """Returns whether it needs the clock stopped, for `flush`."""

    def flush(self, progress: Progress) -> None: ...

    def add_eval(self, row: dict[str, Any]) -> None: ...

    def save(self, progress: Progress) -> None: ...


class _EvalInterrupted(Exception):
    pass


@dataclasses.dataclass
class Loop:
    algorithm: Algorithm
    backend: Backend
    evaluate: Callable[[Any, Callable[[], None]], dict[str, Any]]
    recorder: Recorder
    rules: Rules
    clock: Clock
    progress: Progress
    tokens_per_batch: int
    max_steps: int | None = None
    preemption_count: int = 0
    #: None where no result is claimed, as in a benchmark.
    referee: Referee | None = None
    stop_request: StopRequest = dataclasses.field(default_factory=StopRequest)

    def __post_init__(self) -> None:
        #: The signal that any rank has had, once all ranks know of it.
        self.signal = 0
        self._unsaved = False
        self._has_stepped = self._has_prepared = self._has_stalled = False
        self._last_step_end = self.clock.now()
        self._eval_gap_sec = self._next_gap_sec()

    def run(self) -> str:
        """Runs the trial, from the start or from restored progress, and returns its status."""
        self.backend.pace(self.algorithm.held_params)  # Compiles the runner's code off the clock.
        self._switch_off()
        while (status := self._status()) is None:
            if self.eval_is_due():
                self._eval_and_save()
            else:
                self._train()
        self._save()
        if status != "interrupted" and self.progress.still_evals == len(self.progress.evals):
            self._warn_of_stillness()
        return status

    def _status(self) -> str | None:
        progress, rules = self.progress, self.rules
        if progress.diverged:
            return "diverged"
        if not rules.has_fixed_length and self._meet_target(progress.evals[-1:]):
            return "reached"
        if progress.training_sec >= rules.time_limit_sec:
            return "out_of_time"
        if self._is_ending() and not self.eval_is_due():
            if (self._is_at_budget() or progress.complete) and self._meet_target(progress.evals):
                return "reached"
            return "completed" if self._is_at_budget() else "stopped"
        return "interrupted" if self.signal else None

    def _meet_target(self, rows: Iterable[dict[str, Any]]) -> bool:
        metric = self.algorithm.workload.task.metric
        return any(metric.meets(row[metric.column], self.rules.target) for row in rows)

    def _is_at_budget(self) -> bool:
        """Of steps or tokens."""
        rules = self.rules
        return (
            rules.has_fixed_length and rules.share_used(self.progress, self.tokens_per_batch) >= 1
        )

    def _is_ending(self) -> bool:
        progress = self.progress
        at_limit = self.max_steps is not None and progress.step >= self.max_steps
        return at_limit or progress.complete or progress.stopped_by_caller or self._is_at_budget()

    def may_step_again(self) -> bool:
        return not (self.signal or self._is_ending())

    def eval_is_due(self) -> bool:
        progress = self.progress
        if progress.step == progress.last_eval_step:
            return False
        if progress.step == 1 or self._is_ending():
            return True
        if self.rules.eval_every_steps:
            return progress.step % self.rules.eval_every_steps == 0
        return progress.training_sec - progress.last_eval_sec >= self._eval_gap_sec

    def _next_gap_sec(self) -> float:
        rules = self.rules
        if not rules.evals_close_in or rules.target is None:
            return rules.eval_period_sec
        metric, evals = self.algorithm.workload.task.metric, self.progress.evals
        prepare_sec = max(self.backend.ranks.gather(self.progress.last_prepare_sec or 0))
        return cadence.gap_sec(evals, metric, rules.target, rules.eval_period_sec, prepare_sec)

    def _train(self) -> None:
        """Steps until something needs the clock stopped."""
        if self._has_stepped:
            self._start_clock()
            while not self._step():
                pass
            self._stop_clock()
        else:
            self._first_step()
        self.recorder.flush(self.progress)

    def _first_step(self) -> None:
        resumed = self.progress.step > 0
        seconds = self._timed(self._step, self.progress.usual_step_sec if resumed else None)
        if not resumed:
            self.progress.first_step_sec = seconds
        self._has_stepped = True
        workload = self.algorithm.workload
        if workload.execution.micro_batch_size and not workload.micro_batch_size_was_read:
            raise UsageError("the plug-in's step ignored --micro_batch_size. Leave the flag out.")
        self.backend.check_placement(self.algorithm.held_params)

    def _step(self) -> bool:
        """Returns whether the clock must stop."""
        progress, algorithm = self.progress, self.algorithm
        self._unsaved = True
        if algorithm.update(progress.step, self._train_state):
            progress.prepared_weights = None
        else:
            progress.complete = True
        progress.step += 1
        progress.batches_drawn = algorithm.queue.position
        progress.skipped_steps = algorithm.skipped_steps
        progress.data_wait_sec = algorithm.queue.wait_sec
        self.backend.pace(algorithm.held_params)
        self._guard_precision()
        self._last_step_end = self.clock.now()
        wants_pause = self._agree(self.recorder.after_step(progress))
        out_of_time = progress.training_sec >= self.rules.time_limit_sec
        return wants_pause or out_of_time or bool(self.signal) or self.eval_is_due()

    def _eval_and_save(self) -> None:
        progress = self.progress
        self._unsaved = True
        if not self.rules.skip_evals:
            self._prepare()
            if self._status():
                return
            self.clock.switch("eval")
            try:
                metrics = self.evaluate(self.algorithm.model, self._give_up_if_interrupted)
                if self.referee:
                    self._flag(*self.referee.after_eval(metrics, self._give_up_if_interrupted))
            except _EvalInterrupted:
                return
            finally:
                self.backend.drain()
                self.clock.switch("logging")
            self._record(metrics)
        progress.last_eval_step, progress.last_eval_sec = progress.step, progress.training_sec
        self._save()
        self._agree()

    def _prepare(self) -> None:
        """Calls prepare_for_eval at most once between two updates: a second call corrupts."""
        progress, algorithm = self.progress, self.algorithm
        if algorithm.plugin.prepare_for_eval is None:
            return
        if progress.prepared_weights is not None:
            # A step that raised TrainingCompleteError may or may not have moved the weights.
            same = progress.prepared_weights == self.backend.checksum(algorithm.params)
            if all(self.backend.ranks.gather(same)):
                return
        usual_sec = None if self._has_prepared else progress.last_prepare_sec
        seconds = self._timed(lambda: algorithm.prepare_for_eval(progress.step), usual_sec)
        progress.last_prepare_sec, self._has_prepared = seconds, True
        progress.prepared_weights = self.backend.checksum(algorithm.params)
        self._guard_precision()

    def _record(self, metrics: dict[str, Any]) -> None:
        progress = self.progress
        totals = self.backend.ranks.gather(self.clock.totals())[0]
        row = metrics | {
            "accumulated_eval_time": totals["eval"],
            "accumulated_logging_time": totals["logging"] + totals["checkpoint"],
            "accumulated_submission_time": progress.training_sec,
            "global_step": progress.step,
            "preemption_count": self.preemption_count,
            "score": progress.training_sec,
            "tokens": progress.batches_drawn * self.tokens_per_batch,
            "total_duration": sum(totals.values()),
        }
        progress.evals.append(row)
        self._eval_gap_sec = self._next_gap_sec()
        self.algorithm.eval_results.append((progress.step, dict(row)))
        self.recorder.add_eval(row)
        if self.referee:
            self._check_movement(self.referee.weights)

    def _check_movement(self, weights: str) -> None:
        progress = self.progress
        is_still = weights == progress.evaluated_weights and not progress.diverged
        progress.evaluated_weights = weights
        progress.still_evals = progress.still_evals + 1 if is_still else 1
        # Slow weights, such as Lookahead's, rest for a while between their moves.
        patience = max(_LONGEST_REST_STEPS, self.algorithm.workload.step_hint // 4)
        if progress.step - progress.evals[-progress.still_evals]["global_step"] > patience:
            self._warn_of_stillness()

    def _warn_of_stillness(self) -> None:
        steps = [row["global_step"] for row in self.progress.evals[-self.progress.still_evals :]]
        if len(steps) > 1 and not self._has_stalled and self.backend.ranks.is_leader:
            self._has_stalled = True
            console.warn(
                f"the weights haven't moved between the evals of steps {steps[0]:,} and "
                f"{steps[1]:,}{', or since' * (len(steps) > 2)}. Does the optimizer hold the "
                "parameters that it returns?"
            )

    def _save(self) -> None:
        if self._unsaved:
            self.recorder.flush(self.progress)
            self.clock.switch("checkpoint")
            self.recorder.save(self.progress)
            self.backend.drain()
            self.clock.switch("logging")
            self._unsaved = False

    def _timed(self, work: Callable[[], object], usual_sec: float | None) -> float:
        """Does `work` on the clock, waits for it, and returns the time charged.

        After a resume it compiles again. That time goes in the `recompile` bucket, as far as the
        work took longer than `usual_sec`: some plug-ins compile in every step.
        """
        before = self.clock.seconds("training")
        with self.backend.timing_compilation() as spans:
            self._start_clock()
            spans.clear()  # The referee's.
            work()
            self._stop_clock()
        seconds = self.clock.seconds("training") - before
        if usual_sec is not None:
            compiling = max(self.backend.ranks.gather(_covered_sec(spans)))
            again = min(compiling, max(seconds - usual_sec, 0))
            self.clock.move(again, "training", "recompile")
            seconds -= again
            self._agree()
        return seconds

    def _start_clock(self) -> None:
        if self.referee:
            self._flag(*self.referee.before_start())
        # No rank may still be busy off the clock, or start ahead of it.
        self.backend.ranks.gather(None)
        self.clock.switch("training")

    def _stop_clock(self) -> None:
        self._switch_off()
        if self.referee:
            self._flag(*self.referee.note_stop())

    def _switch_off(self) -> None:
        self.backend.drain()
        self.backend.ranks.gather(None)
        self.clock.switch("logging")
        self._agree()

    def _agree(self, wants_pause: bool = False) -> bool:
        """Shares rank 0's time and any rank's signal. Returns whether any rank wants a pause."""
        stall_sec = self.algorithm.queue.take_stall_sec()
        own = (self.clock.seconds("training"), self.stop_request.signal, wants_pause, stall_sec)
        seconds, signals, pauses, stalls = zip(*self.backend.ranks.gather(own), strict=True)
        self.progress.data_stall_sec += max(stalls)
        self.progress.training_sec, self.signal = seconds[0], max(signals)
        return any(pauses)

    def _give_up_if_interrupted(self) -> None:
        self._agree()
        if self.signal:
            raise _EvalInterrupted

    def _guard_precision(self) -> None:
        if precision_check.undo_change(self.algorithm.workload):
            self._flag("the plug-in changed the matmul precision during training")

    def _flag(self, *reasons: str) -> None:
        for reason in filter(self.progress.mark_non_standard, reasons):
            console.warn(f"{reason}. The run is marked non-standard.")

    def _train_state(self) -> dict[str, Any]:
        """Rank 0's training time, so that a schedule that reads it is the same on all ranks."""
        progress, seconds = self.progress, self.clock.seconds
        return train_state(
            last_eval_time=progress.last_eval_sec,
            accumulated_submission_time=progress.training_sec,
            accumulated_eval_time=seconds("eval"),
            accumulated_logging_time=seconds("logging") + seconds("checkpoint"),
            last_step_end_time=self._last_step_end,
        )


def _covered_sec(spans: Iterable[tuple[float, float]]) -> float:
    """The time during which at least one of them ran."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total
