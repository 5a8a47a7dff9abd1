"""What a workload is: one frozen value that both frameworks read."""

import dataclasses
from typing import Any

from timetrial.common.metrics import PERPLEXITY, Metric

#: Sets the eval period of a .py workload that states no cadence.
EVALS_IN_A_BUDGET = 50


@dataclasses.dataclass(frozen=True)
class DataChoice:
    """The data that a workload's target was set on."""

    #: The `timetrial prepare` source, and the folder's name under --data_dir.
    source: str | None = None
    #: None accepts any tokenizer that fits the vocabulary.
    tokenizer: str | None = None
    #: Where a workload file says that the data is.
    dir: str | None = None
    fingerprint: str | None = None
    #: The keys under [data] that choose a table's columns, such as `label`.
    columns: dict[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class SourceFile:
    """A user's .py file. The digests cover the files beside it that it imports."""

    path: str
    sha256: str
    #: What it was when the target was calibrated, if that was another.
    calibrated_sha256: str | None = None


@dataclasses.dataclass(frozen=True)
class Definition:
    """The defaults are what a record or a file that lacks the key means."""

    name: str
    #: The family's own settings: a frozen dataclass, or a dict.
    model: Any
    data: DataChoice
    #: A value of the metric, on the validation split.
    target: float | None
    budget_sec: float
    eval_period_sec: float
    #: None follows the budget of steps or tokens.
    step_hint: int | None
    batch_size: int
    eval_batch_size: int
    #: For the three sizes, None leaves it to the data.
    num_train_examples: int | None
    num_validation_examples: int | None
    num_eval_train_examples: int | None
    reference_precision: str
    #: Replaces `eval_period_sec` as the cadence.
    eval_every_steps: int | None = None
    metric: Metric = PERPLEXITY
    family: str = "lm"
    file: SourceFile | None = None
    #: With either, a trial trains for just that long, and goes on past the target.
    budget_steps: int | None = None
    budget_tokens: int | None = None

    def steps_hinted(self, tokens_per_batch: int) -> int:
        return (
            self.step_hint or self.budget_steps or -(-(self.budget_tokens or 1) // tokens_per_batch)
        )

    def with_budget(self, steps: int | None, tokens: int | None, hint: int | None) -> "Definition":
        """A None changes nothing, but a new budget brings its own step hint."""
        if not (steps or tokens):
            return dataclasses.replace(self, step_hint=hint or self.step_hint)
        return dataclasses.replace(self, budget_steps=steps, budget_tokens=tokens, step_hint=hint)
