"""Tries a user's model in evals before the clock starts, so that a mistake costs no training."""

from typing import Any

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.datasets.examples import Data
from timetrial.runners.trials.evaluation import Evaluator
from timetrial.workloads.adapter import Adapter

# Of the largest score. They allow for sums in another order, and for nothing more.
_TOLERANCE = {"fp32": 1e-4, "tf32": 2e-3, "bf16": 2e-2}


def inspect(
    workload: Adapter, data: Data, evaluator: Evaluator, is_resumed: bool = False
) -> tuple[list[str], list[str], list[str]]:
    """The figures that each eval gives, what to warn of, and why the run is non-standard."""
    return eval_columns(workload, data, evaluator), list(data.left_out), []


def eval_columns(workload: Adapter, data: Data, evaluator: Evaluator) -> list[str]:
    """The figures that each eval gives."""
    metric = workload.definition.metric
    if names := workload.task.figure_names:
        splits = ("train", "validation", *["test"] * bool(data.test))
        counts = [f"{split}/num_examples" for split in splits[1:]]
        return [*(f"{split}/{name}" for split in splits for name in names), *counts]
    with workload.task.explaining("an eval"):
        model = workload.specimen()
        row = evaluator(model, lambda: None)
        if metric.column not in row:
            made = [key.partition("/")[2] for key in row if key.startswith("train/")]
            raise UsageError(
                f"evals produce {', '.join(made)}, and never the metric {metric.name!r}. Return it "
                "from a function metrics(outputs, targets), or name one of those."
            )
        if not np.isfinite(row["validation/loss"]):
            raise UsageError(f"the loss is {row['validation/loss']} before any training.")
        _check_alone(workload, data, evaluator, model)
    return list(row)


def _check_alone(workload: Adapter, data: Data, evaluator: Evaluator, model: Any) -> None:
    """An example's score must be the same each time, and whatever else is in its batch."""
    size = workload.eval_rows_per_pass(workload.eval_batch_size)
    mixed = np.arange(size) % len(data.validation)
    first, again, alone = (
        evaluator.scores(model, data.validation, indices)["loss"]
        for indices in (mixed, mixed, mixed[:1])
    )
    if not _is_near(first, again, workload):
        raise UsageError(
            "the model's outputs differ from one eval to the next. Is dropout on in eval mode?"
        )
    if not _is_near(first[:1], alone, workload):
        raise UsageError(
            "in an eval, an example's loss depends on the others in its batch, so the result "
            "would depend on the batch size. Does a norm use batch statistics in eval mode, or "
            "does a layer take the batch for a sequence (batch_first)?"
        )


def _is_near(these: np.ndarray, those: np.ndarray, workload: Adapter) -> bool:
    allowed = _TOLERANCE[workload.eval_precision.mode] * np.abs(these).max()
    return bool(np.abs(these - those).max() <= allowed)
