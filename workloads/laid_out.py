"""What a model that a `Layout` describes does alike in both frameworks."""

import abc
from types import ModuleType
from typing import Any

from timetrial.common.errors import UsageError
from timetrial.workloads import family
from timetrial.workloads.adapter import Adapter
from timetrial.workloads.layout import Layout


class Model(family.Model):
    """The defaults are a classifier's."""

    #: The framework's ready-made losses, and the one of them that it has.
    ready_made: ModuleType
    loss = "cross_entropy"
    #: Whether it has blocks for --remat.
    recomputes = False

    def _read_layout(self, workload: Adapter) -> None:
        self.shape = workload.definition.model
        self.layout: Layout = self.shape.layout()
        self.width, self.has_batch_statistics = self.layout.width, bool(self.layout.statistics)
        self.is_random = self.has_dropout = hasattr(self.shape, "dropout_rate")
        if workload.execution.remat and not self.recomputes:
            raise UsageError(
                f"{workload.definition.name} has no blocks to recompute. Drop --remat."
            )

    @abc.abstractmethod
    def in_fp32(self, array: Any) -> Any: ...

    def losses(self, outputs: Any, targets: Any, label_smoothing: Any) -> tuple[Any, Any]:
        return self.ready_made.compute(self.loss, self.in_fp32(outputs), targets, label_smoothing)

    def scores(self, outputs: Any, batch: Any) -> dict[str, Any]:
        targets, weights = batch["targets"], batch["weights"]
        found, _ = self.losses(outputs, targets, 0.0)
        values = {"loss": found, "count": (found == found) | True}
        values |= self.ready_made.marks(self.loss, outputs, targets)
        if weights is not None:
            values = {key: rows * weights for key, rows in values.items()}
        return {key: rows.reshape(len(found), -1).sum(-1) for key, rows in values.items()}

    def activation(self, outputs: Any) -> Any:
        return self.ready_made.activation(self.loss, self.in_fp32(outputs))
