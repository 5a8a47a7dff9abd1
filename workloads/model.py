"""What a family tells an adapter of its model. Each framework's `model.py` adds its own fields."""

import dataclasses
from collections.abc import Callable, Mapping

from timetrial.workloads import losses
from timetrial.workloads.losses import Loss, Outputs
from timetrial.workloads.param_spec import ParamSpec
from timetrial.workloads.spec import Tensor

#: A batch as plug-ins get it: the framework's arrays, on the device.
DeviceBatch = Mapping[str, Tensor]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    parameters: ParamSpec
    loss: Loss
    #: Returns what `Family.compute_metrics` needs of a batch, with a row for each example.
    eval_outputs: Callable[[Loss, Outputs, DeviceBatch], dict[str, Tensor]] = losses.sum_by_example
    #: Whether there are layers for `dropout_rate`.
    has_dropout: bool = False
    #: Whether training may draw random numbers for anything else.
    has_other_randomness: bool = False
    #: Whether it has norms with batch statistics, beside any that `parameters` lists.
    has_other_statistics: bool = False
    #: Whether its outputs are the losses already, from a user's objective. That may draw random
    #: numbers in evals too.
    has_objective: bool = False
    #: Whether an example's loss depends on the others in its batch, so that no batch can be split.
    couples_examples: bool = False
    #: A hash of the model as it was built, if the task doesn't settle that.
    structure: str | None = None
    #: The classes of the framework's layers in it, whose code the referee watches.
    layer_types: frozenset[type] = frozenset()
    #: What to tell a user whose model does something unusual, and plainly on purpose.
    warning: str | None = None

    @property
    def is_random(self) -> bool:
        return self.has_dropout or self.has_other_randomness

    @property
    def has_batch_statistics(self) -> bool:
        """Whether, in training, an example's outputs depend on the others in its batch."""
        return bool(self.parameters.statistics) or self.has_other_statistics
