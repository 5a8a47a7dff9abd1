"""Cross-entropy in fp32, whatever the logits' dtype, with no fp32 copy of the logits.

Shapes: N tokens, V vocabulary, W a row of logits with its padding.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from timetrial.workloads.families.lm.pytorch import padding
from timetrial.workloads.pytorch import internals, modules, numerics

_IGNORED = -100  # The target that F.cross_entropy gives no loss.
# Uncompiled, this many logits are upcast at a time: what a CPU's cache holds, or what keeps a GPU
# busy between two launches.
_CPU_CHUNK, _GPU_CHUNK = 2**19, 2**26


def token_losses(
    logits_BTV: torch.Tensor,
    targets_BT: torch.Tensor,
    label_smoothing: float = 0.0,
    compiled: bool = False,
) -> torch.Tensor:
    if modules.is_traced() or (not compiled and logits_BTV.numel() <= _chunk_size(logits_BTV)):
        return stock_token_losses(logits_BTV, targets_BT, label_smoothing)
    rows = (logits_BTV.flatten(0, -2), targets_BT.flatten().long())
    return _CrossEntropy.apply(*rows, label_smoothing, compiled).view(targets_BT.shape)


def stock_token_losses(
    logits_BTV: torch.Tensor, targets_BT: torch.Tensor, label_smoothing: float = 0.0
) -> torch.Tensor:
    """Has every kind of derivative. Uncompiled, it holds three fp32 copies of the logits."""
    losses = F.cross_entropy(
        logits_BTV.float().flatten(0, -2),
        targets_BT.flatten().long(),
        reduction="none",
        label_smoothing=label_smoothing,
    )
    return losses.view(targets_BT.shape)


class _CrossEntropy(torch.autograd.Function):
    """Saves only the logits that it was given, and computes the softmax again in the backward."""

    @staticmethod
    def forward(
        ctx: Any, logits_NV: torch.Tensor, targets_N: torch.Tensor, smoothing: float, compiled: bool
    ) -> torch.Tensor:
        ctx.smoothing, ctx.compiled, ctx.normaliser_N1 = smoothing, compiled, None
        ctx.save_for_backward(logits_NV, targets_N)
        ctx.save_for_forward(logits_NV, targets_N)
        logits_NV = logits_NV.detach()
        if not compiled:
            chunks = _chunks(logits_NV, targets_N)
            return torch.cat([stock_token_losses(x, targets, smoothing) for x, targets in chunks])
        losses_N, ctx.normaliser_N1 = numerics.compiled(_fused_losses)(
            padding.whole_rows(logits_NV), targets_N, logits_NV.shape[1], smoothing
        )
        return losses_N

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> torch.Tensor:
        logits_NV, targets_N = ctx.saved_tensors
        return (_slopes(logits_NV, targets_N, ctx.smoothing) * tangents[0]).sum(-1)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        (logits_NV, targets_N), (weights_N,) = ctx.saved_tensors, gradients
        is_batched = modules.is_traced() or not internals.has_storage(weights_N)
        if torch.is_grad_enabled() or is_batched:  # A second derivative, or a Jacobian.
            gradient_NV = _slopes(logits_NV, targets_N, ctx.smoothing) * weights_N[:, None]
            return gradient_NV.to(logits_NV.dtype), None, None, None
        logits_NW, width = padding.whole_rows(logits_NV.detach()), logits_NV.shape[1]
        weights_N = weights_N.detach() * (targets_N != _IGNORED)
        arguments = (logits_NW, targets_N, weights_N, width, ctx.smoothing)
        if ctx.compiled:
            gradient_NW = numerics.compiled(_fused_gradient)(ctx.normaliser_N1, *arguments)
        else:
            gradient_NW = _chunked_gradient(*arguments)
        return padding.trim_gradient(gradient_NW, width), None, None, None


def _slopes(logits_NV: torch.Tensor, targets_N: torch.Tensor, smoothing: float) -> torch.Tensor:
    """Each token's loss differentiated by its logits, in operations that have derivatives."""
    width, targets_N1 = logits_NV.shape[1], targets_N[:, None]
    is_target = torch.arange(width, device=logits_NV.device) == targets_N1
    expected_NV = is_target * (1.0 - smoothing) + smoothing / width
    return (logits_NV.float().softmax(-1) - expected_NV) * (targets_N1 != _IGNORED)


def _chunked_gradient(
    logits_NW: torch.Tensor,
    targets_N: torch.Tensor,
    weights_N: torch.Tensor,
    width: int,
    smoothing: float,
) -> torch.Tensor:
    gradient_NW = logits_NW.new_empty(logits_NW.shape)
    columns = (targets_N.clamp(min=0)[:, None], weights_N[:, None])
    for logits, gradient, targets, weights in _chunks(
        logits_NW[:, :width], gradient_NW[:, :width], *columns
    ):
        slopes = logits.float().softmax(-1)
        if smoothing:
            slopes -= smoothing / width
        slopes.scatter_(1, targets, slopes.gather(1, targets) - (1.0 - smoothing))
        gradient.copy_(slopes.mul_(weights))
    gradient_NW[:, width:] = 0
    return gradient_NW


def _fused_losses(
    logits_NW: torch.Tensor, targets_N: torch.Tensor, width: int, smoothing: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The losses and the log of the softmax's divisor. Compiled, it upcasts on the fly."""
    is_real = torch.arange(logits_NW.shape[1], device=logits_NW.device) < width
    x_NW = torch.where(is_real, logits_NW.float(), -torch.inf)
    # In the form that Inductor turns into a single pass.
    top_N1 = x_NW.amax(-1, keepdim=True)
    normaliser_N1 = top_N1 + (x_NW - top_N1).exp().sum(-1, keepdim=True).log()
    counts_N1 = targets_N[:, None] != _IGNORED
    expected_N1 = logits_NW[:, :width].gather(1, targets_N[:, None] * counts_N1).float()
    if smoothing:
        mean_N1 = torch.where(is_real, logits_NW.float(), 0.0).sum(-1, keepdim=True) / width
        expected_N1 = expected_N1 + smoothing * (mean_N1 - expected_N1)
    return torch.where(counts_N1, normaliser_N1 - expected_N1, 0.0)[:, 0].clone(), normaliser_N1


def _fused_gradient(
    normaliser_N1: torch.Tensor,
    logits_NW: torch.Tensor,
    targets_N: torch.Tensor,
    weights_N: torch.Tensor,
    width: int,
    smoothing: float,
) -> torch.Tensor:
    columns_W = torch.arange(logits_NW.shape[1], dtype=torch.int32, device=logits_NW.device)
    is_target = columns_W == targets_N[:, None].int()
    slopes_NW = (logits_NW.float() - normaliser_N1).exp() - smoothing / width
    slopes_NW = torch.where(is_target, slopes_NW - (1 - smoothing), slopes_NW)
    return torch.where(columns_W < width, slopes_NW * weights_N[:, None], 0.0).to(logits_NW.dtype)


def _chunks(rows_NV: torch.Tensor, *others: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    rows = max(1, _chunk_size(rows_NV) // rows_NV.shape[1])
    return zip(*(tensor.split(rows) for tensor in (rows_NV, *others)), strict=True)


def _chunk_size(logits: torch.Tensor) -> int:
    return _CPU_CHUNK if logits.is_cpu else _GPU_CHUNK
