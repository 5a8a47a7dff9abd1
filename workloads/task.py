"""What a workload's .py file imports. docs/own_workload.md shows how to write one."""

import dataclasses

from timetrial.common.errors import UsageError
from timetrial.common.metrics import Metric
from timetrial.datasets.arrays import Arrays
from timetrial.datasets.items import Items
from timetrial.workloads import losses, settings

__all__ = ["Arrays", "Definition", "Items", "Metric"]

_RULES: dict[str, settings.Rule] = settings.OF_ANY_WORKLOAD | {
    "metric": (
        "a task.Metric, with a name such as 'accuracy' and higher_is_better True or False",
        lambda v: (
            isinstance(v, Metric)
            and isinstance(v.name, str)
            and v.name.isidentifier()
            and isinstance(v.higher_is_better, bool)
        ),
    ),
    "loss": settings.one_of(losses.TYPES),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Definition:
    """The rules of a workload. Its file holds one as `DEFINITION`.

    Attributes:
        metric: what the target is set in: `loss`, one that comes with a ready-made loss, or one
            that the file's `metrics` function returns.
        budget_sec: how long a trial may train.
        batch_size: the default, and the one that `step_hint` assumes.
        step_hint: the number of steps that schedules are planned for. Only one of the next two
            budgets can take its place.
        budget_steps: trains for just so many steps, whatever the time and the target.
        budget_tokens: the same, in examples.
        name: the default is the file's.
        target: None until `timetrial calibrate` has measured one.
        loss: `cross_entropy`, `binary_cross_entropy`, `squared_error` or `absolute_error`. Without
            it, the file defines `pytorch_loss` or `jax_loss`.
        eval_period_sec: the training time between evals. By default they are 1/50 of the budget
            apart, and closer near the target.
        eval_every_steps: evaluates by steps instead.
        eval_batch_size: the default is `batch_size`. It doesn't change a result.
        num_validation_examples: how many an eval scores, as a fixed random sample. The default
            is all.
        num_eval_train_examples: the most of the training split. The default is as many again.
        reference_precision: that of evals, and the default for training.
    """

    metric: Metric
    budget_sec: float
    batch_size: int
    step_hint: int | None = None
    budget_steps: int | None = None
    budget_tokens: int | None = None
    name: str | None = None
    target: float | None = None
    loss: str | None = None
    eval_period_sec: float | None = None
    eval_every_steps: int | None = None
    eval_batch_size: int | None = None
    num_validation_examples: int | None = None
    num_eval_train_examples: int | None = None
    reference_precision: str = "fp32"

    def __post_init__(self) -> None:
        optional = {field.name for field in dataclasses.fields(self) if field.default is None}
        given = {k: v for k, v in vars(self).items() if v is not None or k not in optional}
        settings.check(given, _RULES)
        if not (self.step_hint or self.budget_steps or self.budget_tokens):
            raise UsageError("DEFINITION needs a `step_hint`, `budget_steps` or `budget_tokens`.")
        name, rises = self.metric.name, self.metric.higher_is_better
        if losses.is_higher_better(name) not in (None, rises):
            raise UsageError(f"the metric {name!r} needs higher_is_better={not rises}.")
