"""What the PyTorch baselines share: the schedule, and all of a step but the update itself."""

import math
from typing import Any

import torch
from torch.optim.adamw import adamw

from timetrial.submissions.pytorch_gradients import gradients
from timetrial.submissions.recipe import Settings
from timetrial.workloads import spec

__all__ = ["backward", "trainable", "warmup_and_cosine"]


def trainable(model: torch.nn.Module) -> list[torch.nn.Parameter]:
    return [p for p in model.parameters() if p.requires_grad]


def warmup_and_cosine(
    workload: spec.Workload, settings: Settings, optimizer: torch.optim.Optimizer
) -> torch.optim.lr_scheduler.LambdaLR:
    """A linear warm-up to the optimizer's rate, and a cosine decay to zero."""
    warmup, steps = settings.steps(workload)

    def share_of_peak(step: int) -> float:
        if step < warmup:
            return step / warmup
        return (1 + math.cos(math.pi * min(1, (step - warmup) / max(1, steps - warmup)))) / 2

    return torch.optim.lr_scheduler.LambdaLR(optimizer, share_of_peak)


def backward(
    workload: spec.Workload, settings: Settings, model: torch.nn.Module, batch: Any, rng: Any
) -> torch.Tensor:
    """Returns the loss, and leaves a clipped `.grad` on every parameter that isn't frozen."""
    smoothing, rate = settings.label_smoothing, settings.dropout_rate
    loss, _, _ = gradients(
        workload, model, None, batch, rng, label_smoothing=smoothing, dropout_rate=rate
    )
    params = trainable(model)
    for p in (p for p in params if p.grad is None):  # As in JAX, where the batch didn't use it.
        p.grad = torch.zeros_like(p)
    if settings.grad_clip is not None:
        torch.nn.utils.clip_grad_norm_(params, settings.grad_clip)
    return loss


def fused_adamw(
    params: list[torch.Tensor],
    gradients: list[torch.Tensor],
    means: list[torch.Tensor],
    squares: list[torch.Tensor],
    step: int,
    **settings: float,
) -> None:
    """AdamW's step of that number, from 1, in one pass over the tensors and with no compiling.

    The settings are `lr`, `beta1`, `beta2`, `eps` and `weight_decay`.
    """
    taken = torch.full((len(params),), step - 1, dtype=torch.float32, device=params[0].device)
    options: Any = {"fused": True, "amsgrad": False, "maximize": False, **settings}
    adamw(params, gradients, means, squares, [], list(taken.unbind()), **options)
