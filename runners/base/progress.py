"""How far a trial has come. A checkpoint stores this beside the plug-in's state."""

import dataclasses
import math
from typing import Any


@dataclasses.dataclass
class Progress:
    step: int = 0
    batches_drawn: int = 0
    #: Of those steps, the ones whose gradients overflowed in fp16.
    skipped_steps: int = 0
    #: Rank 0's reading of the training clock, which all ranks decide by.
    training_sec: float = 0.0
    first_step_sec: float | None = None
    data_wait_sec: float = 0.0
    #: The time that a device stood idle for want of a batch, on each step's worst rank.
    data_stall_sec: float = 0.0
    #: The plug-in raised TrainingCompleteError.
    complete: bool = False
    stopped_by_caller: bool = False
    #: The rows of eval_measurements.csv.
    evals: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    last_eval_step: int = 0
    last_eval_sec: float = 0.0
    #: The weights' checksum if prepare_for_eval has run since the last update, else None.
    prepared_weights: str | None = None
    last_prepare_sec: float | None = None
    #: The weights' checksum at the last eval.
    evaluated_weights: str | None = None
    #: The evals in a row, up to the last, that have seen those weights.
    still_evals: int = 1
    hyperparameters_read: list[str] = dataclasses.field(default_factory=list)
    non_standard: list[str] = dataclasses.field(default_factory=list)

    def mark_non_standard(self, reason: str) -> bool:
        """Returns whether the reason is new."""
        is_new = reason not in self.non_standard
        self.non_standard += [reason] * is_new
        return is_new

    @property
    def steps_spent(self) -> int:
        """A call that draws three batches is three steps. One that draws none is still one."""
        return max(self.step, self.batches_drawn)

    @property
    def diverged(self) -> bool:
        last = self.evals[-1] if self.evals else {}
        return any(not math.isfinite(last[key]) for key in last if key.endswith(("/loss", "/ppl")))

    @property
    def usual_step_sec(self) -> float:
        """The mean time of the steps after the first, or 0 if there has been none."""
        if self.step < 2:
            return 0.0
        return (self.training_sec - (self.first_step_sec or 0.0)) / (self.step - 1)
