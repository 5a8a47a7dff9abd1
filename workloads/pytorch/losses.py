"""The ready-made losses, for each target. A negative label marks one to leave out."""

import functools

import torch
import torch.nn.functional as F

from timetrial.workloads import losses
from timetrial.workloads.pytorch import internals


def ready_made(kind: str) -> losses.Loss:
    """`kind` is a key of `losses.TYPES`."""
    compute = functools.partial(_compute, kind)
    if kind not in losses.CLASSIFYING:
        return losses.Loss(type=losses.TYPES[kind], compute=compute, activation=in_fp32)
    return losses.Loss(
        type=losses.TYPES[kind],
        compute=compute,
        activation=functools.partial(_activation, kind),
        judge=functools.partial(_judge, kind),
        smooths_labels=True,
    )


def in_fp32(outputs: losses.Outputs) -> losses.Outputs:
    return internals.map_tensors(lambda x: x.float() if x.is_floating_point() else x, outputs)


def _compute(
    kind: str, x: torch.Tensor, targets: torch.Tensor, smoothing: float
) -> tuple[torch.Tensor, torch.Tensor | None]:
    x = x.float()
    if kind == "cross_entropy":
        are_labels = not targets.is_floating_point()
        wanted = targets.long().clamp(min=0).flatten() if are_labels else targets.flatten(0, -2)
        flat = F.cross_entropy(
            x.flatten(0, -2), wanted, reduction="none", label_smoothing=float(smoothing)
        )
        return flat.view(x.shape[:-1]), targets >= 0 if are_labels else None
    targets = targets.float()
    if kind == "binary_cross_entropy":
        smoothed = targets + smoothing * (0.5 - targets)
        return F.binary_cross_entropy_with_logits(x, smoothed, reduction="none"), targets >= 0
    return (x - targets).square() if kind == "squared_error" else (x - targets).abs(), None


def _judge(kind: str, x: torch.Tensor, targets: torch.Tensor) -> dict[str, torch.Tensor]:
    if kind == "binary_cross_entropy":
        return {"correct": (x > 0) == (targets > 0.5), "unknown": targets > 1}
    labels = targets.argmax(-1) if targets.is_floating_point() else targets.long()
    return {"correct": x.argmax(-1) == labels, "unknown": labels >= x.shape[-1]}


def _activation(kind: str, x: torch.Tensor) -> torch.Tensor:
    x = x.float()
    return x.softmax(-1) if kind == "cross_entropy" else x.sigmoid()
