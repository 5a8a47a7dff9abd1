"""The ready-made losses, for each target. A negative label marks one to leave out."""

from typing import Any

import torch
import torch.nn.functional as F


def compute(kind: str, x: torch.Tensor, targets: torch.Tensor, smoothing: float) -> tuple[Any, Any]:
    """As `family.Model.losses`."""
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


def marks(kind: str, x: torch.Tensor, targets: torch.Tensor) -> dict[str, torch.Tensor]:
    """What else is summed over a classifier's targets."""
    if kind == "binary_cross_entropy":
        return {"correct": (x > 0) == (targets > 0.5), "unknown": targets > 1}
    labels = targets.argmax(-1) if targets.is_floating_point() else targets.long()
    return {"correct": x.argmax(-1) == labels, "unknown": labels >= x.shape[-1]}


def activation(kind: str, x: torch.Tensor) -> torch.Tensor:
    return x.softmax(-1) if kind == "cross_entropy" else x.sigmoid()
