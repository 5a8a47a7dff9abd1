"""DLRM's loss, which is also its metric, on the arrays of either framework."""

import dataclasses

import numpy as np

from timetrial.datasets.examples import Data
from timetrial.workloads import losses
from timetrial.workloads.family import EvalOutputs
from timetrial.workloads.losses import Loss
from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.spec import Tensor
from timetrial.workloads.task import Task


def loss(binary: Loss) -> Loss:
    """The framework's binary cross-entropy, on flat arrays and without label smoothing."""

    def compute(logits: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, None]:
        return binary.compute(logits.reshape(-1), targets.reshape(-1), 0.0)[0], None

    def align(weights: Tensor, values: Tensor) -> Tensor:
        return losses.align_weights(weights.reshape(-1), values)

    return dataclasses.replace(binary, compute=compute, align_weights=align, smooths_labels=False)


def eval_outputs(loss: Loss, logits: Tensor, batch: DeviceBatch) -> dict[str, Tensor]:
    return {"loss": loss.compute(logits, batch["targets"], 0.0)[0]}


def compute_metrics(task: Task, data: Data, outputs: EvalOutputs) -> dict[str, float]:
    return {"loss": float(outputs["loss"].mean(dtype=np.float64))}
