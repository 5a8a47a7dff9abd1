"""The ready-made losses: the shapes that each takes, and the metrics that come with it."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from timetrial.common import trees
from timetrial.common.errors import UsageError
from timetrial.common.metrics import perplexity
from timetrial.workloads.spec import LossType

TYPES = {
    "cross_entropy": LossType.SOFTMAX_CROSS_ENTROPY,
    "binary_cross_entropy": LossType.SIGMOID_CROSS_ENTROPY,
    "squared_error": LossType.MEAN_SQUARED_ERROR,
    "absolute_error": LossType.MEAN_ABSOLUTE_ERROR,
}
CLASSIFYING = ("cross_entropy", "binary_cross_entropy")
_FALLING = "loss error error_rate ppl perplexity nll mse rmse mae mape rmsle wer cer fid brier"
_RISING = "accuracy acc f1 auc auroc roc_auc precision recall r2 bleu ssim psnr iou miou dice ndcg"
_HIGHER_IS_BETTER = dict.fromkeys(_FALLING.split(), False) | dict.fromkeys(_RISING.split(), True)
#: What may stand around a metric's name without turning it over, as `neg_` would.
_QUALIFIERS = re.compile(
    r"^((val|valid|validation|eval|test|mean|avg|macro|micro|weighted|balanced|top_?\d+)_)*"
    r"|(_score|_macro|_micro|_weighted|_top_?\d+|(@|_at_)\d+)$"
)
_DOUBT = 1e-4


def is_higher_better(metric: str) -> bool | None:
    """None unless its name is a usual one, which leaves no doubt."""
    return _HIGHER_IS_BETTER.get(_QUALIFIERS.sub("", re.sub(r"[ /-]", "_", metric.lower())))


def predictions(outputs: Any) -> Any:
    found = outputs.get("logits") if isinstance(outputs, Mapping) else outputs
    if not hasattr(found, "shape"):
        raise UsageError(
            "a ready-made loss takes an array, or a dict with `logits`, and the model returns a "
            f"{type(outputs).__name__} of {trees.describe(outputs) or 'no arrays'}."
        )
    return found


def fitted(kind: str, outputs: Any, targets: Any) -> Any:
    """The predictions, in a shape that goes with the targets'. Nothing is left to broadcast."""
    found = predictions(outputs)
    shape, wanted = tuple(found.shape), tuple(getattr(targets, "shape", ()))
    if kind == "cross_entropy":
        are_labels = "float" not in str(getattr(targets, "dtype", "float"))
        if shape[1:] and shape[-1] > 1 and wanted == (shape[:-1] if are_labels else shape):
            return found
        need = (
            "logits with two or more classes on the last axis, and integer targets without that "
            "axis or probabilities with it"
        )
    elif wanted and shape in (wanted, (*wanted, 1)):
        return found.reshape(wanted)
    else:
        need = "outputs of the targets' shape"
    raise UsageError(
        f"{kind} needs {need}. The model returns {trees.describe(found)}, and the targets are "
        f"{trees.describe(targets)}."
    )


def perfect(kind: str, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Predictions like `outputs` that are right, and sure, about every target."""
    if kind == "cross_entropy" and targets.dtype.kind != "f":
        targets = targets[..., None] == np.arange(outputs.shape[-1])
    best = targets.astype(outputs.dtype).reshape(outputs.shape)
    if kind not in CLASSIFYING:
        return best
    sure = best.clip(_DOUBT, 1 - _DOUBT)
    return np.log(sure if kind == "cross_entropy" else sure / (1 - sure))


def check_per_example(name: str, losses: Any, targets: Any) -> None:
    shapes = [tuple(leaf.shape) for leaf in trees.leaves(targets)]
    shape = tuple(getattr(losses, "shape", ()))
    if not shape or not any(shape == each[: len(shape)] for each in shapes):
        found = f"the shape {shape}" if hasattr(losses, "shape") else f"a {type(losses).__name__}"
        cause = "Don't reduce it over the batch." if not shape else "Was an axis broadcast?"
        raise UsageError(
            f"{name} must return a loss for each example or each target, and it returned {found} "
            f"for the targets {trees.describe(targets)}. {cause}"
        )


def figures(scores: Mapping[str, np.ndarray], metric: str) -> dict[str, float]:
    """`scores` have each example's summed `loss`, its `count` of targets, and how many are
    `correct` or `unknown` to the model. Besides the loss and the accuracy, only `metric`."""
    sums = {key: float(rows.sum(dtype=np.float64)) for key, rows in scores.items()}
    if sums.get("unknown"):
        raise UsageError("the targets have a class for which the model has no logit.")
    if not sums["count"] > 0:
        raise UsageError("every target of an eval is masked out, so it has no loss.")
    found = {"loss": sums["loss"] / sums["count"]}
    if "correct" in sums:
        found["accuracy"] = sums["correct"] / sums["count"]
        error_rate = (sums["count"] - sums["correct"]) / sums["count"]
        derived = {"error_rate": error_rate, "ppl": perplexity(found["loss"])}
        found |= {metric: derived[metric]} if metric in derived else {}
    return found
