"""A loss as a record, and the ready-made losses: their shapes and the metrics that they give."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from timetrial.common import trees
from timetrial.common.errors import UsageError
from timetrial.common.metrics import perplexity
from timetrial.workloads.spec import LossType, Tensor

#: What a model returns: an array of either framework, or dicts and tuples of arrays.
Outputs: TypeAlias = Any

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


def align_weights(weights: Tensor, losses: Tensor) -> Tensor:
    """Adds axes at the end of the weights, so that they broadcast to the losses."""
    sizes = zip(weights.shape, losses.shape, strict=False)
    if weights.ndim > losses.ndim or any(size not in (1, wanted) for size, wanted in sizes):
        raise UsageError(
            f"`weights` of the shape {tuple(weights.shape)} don't fit losses of "
            f"{tuple(losses.shape)}."
        )
    return weights.reshape(*weights.shape, *[1] * (losses.ndim - weights.ndim))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loss:
    """Its functions take the arrays of one framework."""

    type: LossType
    #: Takes the outputs, the targets and the label smoothing. Returns the fp32 loss of each
    #: example or target, and a mask of the valid ones (None if all are).
    compute: Callable[[Outputs, Tensor, Tensor], tuple[Tensor, Tensor | None]]
    #: For `output_activation_fn`.
    activation: Callable[[Outputs], Tensor] = lambda outputs: outputs
    #: Returns masks of the targets that are predicted `correct`, or `unknown` to the model.
    judge: Callable[[Outputs, Tensor], dict[str, Tensor]] = lambda outputs, targets: {}
    #: How many targets each loss is the sum of, if that is more than one.
    count_targets: Callable[[Tensor], Tensor] | None = None
    align_weights: Callable[[Tensor, Tensor], Tensor] = align_weights
    smooths_labels: bool = False
    #: Whether the number of valid targets isn't known before the loss is computed.
    ignores_targets: bool = False


def sum_by_example(loss: Loss, outputs: Outputs, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each example's summed `loss`, its `count` of targets, and what `loss.judge` counts."""
    losses, is_valid = loss.compute(outputs, batch["targets"], 0.0)
    values = {"loss": losses, "count": (losses == losses) | True}
    values |= loss.judge(outputs, batch["targets"])
    for mask in (each for each in (is_valid, batch["weights"]) if each is not None):
        values = {key: rows * loss.align_weights(mask, losses) for key, rows in values.items()}
    return {key: rows.reshape(len(losses), -1).sum(-1) for key, rows in values.items()}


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


def compute_metrics(outputs: Mapping[str, np.ndarray], metric: str = "loss") -> dict[str, float]:
    """The loss, a classifier's accuracy, and `metric`, from what `sum_by_example` gave."""
    keys = outputs.keys() & {"loss", "count", "correct", "unknown"}
    sums = {key: float(outputs[key].sum(dtype=np.float64)) for key in keys}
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
