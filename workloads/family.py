"""What a family of workloads provides: one task, and a model for each framework.

A family says what is computed. The adapters say how: on which devices and in which precision.
"""

import abc
import contextlib
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.datasets.examples import Batch, Data
from timetrial.workloads import settings, spec
from timetrial.workloads.definition import Definition
from timetrial.workloads.execution import FRAMEWORKS
from timetrial.workloads.precision import Policy


class Task(abc.ABC):
    """A definition's data and metrics, with no framework."""

    built_in: ClassVar[Sequence[Definition]] = ()
    #: The names of those that are AlgoPerf's, which would take weeks on a CPU.
    official: ClassVar[Sequence[str]] = ()
    #: What a workload file may set under [model]. None leaves the check to the model.
    model_rules: ClassVar[Mapping[str, settings.Rule] | None] = None
    #: Whether its code is a user's, which may load a framework and must be tried before a trial.
    is_users: ClassVar[bool] = False
    #: What a record's `tokens` count.
    unit: ClassVar[str] = "examples"
    #: `bench`'s default batch for each device. None takes the workload's for all together.
    bench_rows: ClassVar[int | None] = None
    #: The names of an eval's figures. None leaves them to a first eval, before the clock starts.
    figure_names: Sequence[str] | None = None
    #: Whether a batch is arrays with a row for each example, which micro-batches can split.
    has_rows: ClassVar[bool] = True
    #: Whether the sizes of evals are the data's, unless a workload file sets them.
    sizes_follow_data: ClassVar[bool] = False
    tokens_per_example = 1
    #: How many examples one device can evaluate at once.
    most_eval_rows = sys.maxsize

    #: The flags that name a further part of the data, if they are given.
    paths: Mapping[str, str] = types.MappingProxyType({})
    #: What was opened, in a workload that has data.
    data: Data | None = None

    def __init__(self, definition: Definition) -> None:
        self.definition = definition

    @classmethod
    def model_from(cls, table: Mapping[str, Any]) -> Any:
        """`Definition.model`, from all of its keys. Refuses values that don't go together."""
        return dict(table)

    def frameworks(self) -> Sequence[str]:
        """Those that it has a model for."""
        return FRAMEWORKS

    @abc.abstractmethod
    def locate(self, data_dir: str) -> str:
        """What `open` takes. Refuses data that is missing, if it can tell."""

    @abc.abstractmethod
    def open(self, location: str) -> Data: ...

    def check(self, data: Data, classes: int | None = None) -> None:  # noqa: B027
        """Refuses data that opens, but that no new trial should train a model of `classes` on."""

    def synthetic(self, examples: int) -> Data | None:
        """At least that many made-up examples, if their shapes are known without real ones."""
        return None

    @abc.abstractmethod
    def figures(self, scores: Mapping[str, Any]) -> dict[str, float]:
        """`loss` and the metrics, from `Model.scores` of all of a split's examples, in order."""

    def best_figures(self, scores: Mapping[str, Any]) -> dict[str, float]:
        """Those of a user's metrics if every prediction were right, where that can be told."""
        return {}

    def properties(self) -> dict[str, Any]:
        """Further attributes of the workload, under AlgoPerf's names."""
        return {}

    def flops_per_token(self) -> float | None:
        """Of a forward and backward pass. None leaves it to the audit's count."""
        return None

    def explaining(self, doing: str) -> contextlib.AbstractContextManager[None]:
        """Inside, an error in a user's code becomes a message that names its line."""
        return contextlib.nullcontext()

    def sources(self) -> dict[str, bytes]:
        """The user's files, by a relative name, to keep with a trial."""
        return {}


class Model(abc.ABC):
    """What the models of both frameworks have. Each adapter's `Model` adds its own part."""

    loss_type = spec.LossType.SOFTMAX_CROSS_ENTROPY
    param_shapes: spec.ParameterShapeTree
    param_types: spec.ParameterTypeTree
    #: As `spec.Workload.model_width`.
    width: int
    #: The attention kernel in training, for the record.
    attention_kernel: str | None = None
    #: A hash of the model as it was built, if the workload's definition doesn't settle that.
    structure: str | None = None
    #: The classes of the framework's layers in it, whose code the referee watches.
    layer_types: frozenset[type] = frozenset()

    #: Whether training draws random numbers, and whether there are layers for `dropout_rate`.
    is_random = has_dropout = False
    #: Whether, in training, an example's outputs depend on the others in its batch.
    has_batch_statistics = False
    smooths_labels = True
    #: Whether `losses` may leave targets out, so that their number isn't known beforehand.
    ignores_targets = False

    @abc.abstractmethod
    def losses(self, outputs: Any, targets: Any, label_smoothing: Any) -> tuple[Any, Any]:
        """In fp32, with a row for each example. Beside them: which of them count, or None."""

    @abc.abstractmethod
    def scores(self, outputs: Any, batch: Batch) -> dict[str, Any]:
        """What `Task.figures` needs, on the device, with a row for each example."""

    @abc.abstractmethod
    def activation(self, outputs: Any) -> Any: ...

    @abc.abstractmethod
    def is_output(self, param_key: str) -> bool: ...

    @abc.abstractmethod
    def dense(self, a: np.ndarray, b: np.ndarray, policy: Policy) -> np.ndarray:
        """`a @ b` as the model's dense layers compute it, for the probe."""

    def check_outputs(self, model: Any, gather: Callable[[bool], Iterable[bool]]) -> int | None:
        """Refuses outputs that the loss would misread. Returns a user's number of logits."""
        return None

    def sizes(self, targets: Any) -> Any:
        """How many targets each loss is summed over. None means one."""
        return None

    def weights_for(self, mask: Any, losses: Any) -> Any:
        """The mask, with axes added at its end so that it broadcasts to the losses."""
        sizes = zip(mask.shape, losses.shape, strict=False)
        if mask.ndim > losses.ndim or any(size not in (1, wanted) for size, wanted in sizes):
            raise UsageError(
                f"`weights` of the shape {tuple(mask.shape)} don't fit losses of "
                f"{tuple(losses.shape)}."
            )
        return mask.reshape(*mask.shape, *[1] * (losses.ndim - mask.ndim))
