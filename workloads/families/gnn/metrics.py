"""The graph network's loss and metrics, on the arrays of either framework."""

import dataclasses
import math

import numpy as np

from timetrial.datasets.examples import LAST_SAMPLED_REVISION, Data
from timetrial.workloads import spec
from timetrial.workloads.family import EvalOutputs
from timetrial.workloads.losses import Loss
from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.spec import Tensor
from timetrial.workloads.task import Task


def loss(binary: Loss) -> Loss:
    """The framework's binary cross-entropy, with AlgoPerf's smoothing and under its name."""

    def compute(logits: Tensor, targets: Tensor, smoothing: float) -> tuple[Tensor, None]:
        smoothed = (1 - smoothing) * targets + smoothing / targets.shape[-1]
        return binary.compute(logits, smoothed, 0.0)[0], None

    return dataclasses.replace(binary, type=spec.LossType.SOFTMAX_CROSS_ENTROPY, compute=compute)


def eval_outputs(
    loss: Loss, logits: Tensor, batch: DeviceBatch, shares: int = 1
) -> dict[str, Tensor]:
    """The batch joins that many devices' `shares`, each of which ends in a padding graph."""
    targets, weights, width = batch["targets"], batch["weights"], logits.shape[-1]
    found = {"logits": logits, "targets": targets, "weights": weights}
    found["loss"] = loss.compute(logits, targets, 0.0)[0] * weights
    return {
        key: x.reshape(shares, -1, width)[:, :-1].reshape(-1, width) for key, x in found.items()
    }


def compute_metrics(task: Task, data: Data, outputs: EvalOutputs) -> dict[str, float]:
    counted, is_yes = outputs["weights"] > 0, outputs["targets"] > 0
    count = max(int(counted.sum()), 1)
    ranked = counted
    if task.data.source is None and data.revision > LAST_SAMPLED_REVISION:
        # Any model has an average precision of 1 on a label that is never 0.
        ranked = counted & (counted & ~is_yes).any(axis=0)
    return {
        "accuracy": int(((outputs["logits"] > 0) == is_yes)[counted].sum()) / count,
        "loss": float(outputs["loss"].sum(dtype=np.float64)) / count,
        "mean_average_precision": _mean_average_precision(outputs["logits"], is_yes, ranked),
    }


def _mean_average_precision(logits: np.ndarray, is_yes: np.ndarray, counted: np.ndarray) -> float:
    """Over the tasks that have a positive, from fp32 probabilities, whose ties count."""
    from scipy.special import expit
    from sklearn.metrics import average_precision_score

    if np.isnan(logits).any():
        return math.nan
    tasks = zip(expit(logits).T, is_yes.T, counted.T, strict=True)
    each = [
        average_precision_score(yes[rows], p[rows]) for p, yes, rows in tasks if yes[rows].any()
    ]
    return float(np.mean(each)) if each else math.nan
