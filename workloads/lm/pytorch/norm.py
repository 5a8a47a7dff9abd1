"""The RMS norm, with a backward pass for the CPU, where PyTorch's own takes a dozen operators."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from timetrial.workloads.pytorch import internals, modules


class RmsNorm(nn.RMSNorm):
    eps: float

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not x.is_cpu or modules.is_traced() or x.dtype != self.weight.dtype:
            return super().forward(x)
        return _Norm.apply(x, self.weight, self.eps)


def _factor(x: torch.Tensor, epsilon: float) -> torch.Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return (length.square() / x.shape[-1] + epsilon).rsqrt()


def _through(x: torch.Tensor, direction: torch.Tensor, epsilon: float) -> torch.Tensor:
    """Times the Jacobian of the norm without its weight, which is symmetric."""
    factor = _factor(x, epsilon)
    return factor * (direction - x * factor.square() * (direction * x).mean(-1, keepdim=True))


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        ctx.epsilon, ctx.factor = epsilon, _factor(x, epsilon)
        ctx.save_for_backward(x, weight)
        ctx.save_for_forward(x, weight)
        return (x * ctx.factor).mul_(weight)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> torch.Tensor:
        x, weight = ctx.saved_tensors
        return _through(x, tangents[0], ctx.epsilon) * weight + x * ctx.factor * tangents[1]

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        (x, weight), (gradient,), factor = ctx.saved_tensors, gradients, ctx.factor
        is_batched = modules.is_traced() or not internals.has_storage(gradient)
        if torch.is_grad_enabled() or is_batched:  # A second derivative, or a Jacobian.
            by_weight = gradient * F.rms_norm(x, weight.shape, eps=ctx.epsilon)
            by_x = _through(x, gradient * weight, ctx.epsilon)
            return by_x, by_weight.sum_to_size(weight.shape), None
        # A layer norm's kernel, told that the mean is 0. What it takes off for the mean goes back.
        mean, wanted = torch.zeros_like(factor), [True, True, False]
        by_x, by_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, x, weight.shape, mean, factor, weight, None, wanted
        )
        return by_x.addcmul_(factor, (gradient * weight).mean(-1, keepdim=True)), by_weight, None
