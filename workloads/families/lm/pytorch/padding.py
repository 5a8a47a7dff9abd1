"""Logits exactly V wide, on rows that are padded in memory.

The head's matmuls and the loss's kernels are fast only on aligned rows. A plain slice would hand
the loss ragged ones, and copy their gradient, the largest tensor of the step, to pad it again. So
the loss reads the rows whole and writes a padded gradient, which the head takes as it is. Any
other gradient that reaches the logits is padded by a copy.
"""

from typing import Any

import torch
import torch.nn.functional as F

from timetrial.workloads.pytorch import internals, modules


def trim(padded: torch.Tensor, width: int) -> torch.Tensor:
    """The first `width` columns, with no copy."""
    return padded[..., :width] if modules.is_traced() else _Trim.apply(padded, width)


def whole_rows(rows_NV: torch.Tensor) -> torch.Tensor:
    """With whatever lies between one row and the next, if that is less than a row."""
    (count, width), (stride, step) = rows_NV.shape, rows_NV.stride()
    end = (rows_NV.storage_offset() + count * stride) * rows_NV.element_size()
    if step == 1 and width < stride < 2 * width and end <= rows_NV.untyped_storage().nbytes():
        return rows_NV.as_strided((count, stride), (stride, 1))
    return rows_NV


def trim_gradient(padded_NW: torch.Tensor, width: int) -> torch.Tensor:
    """The first `width` columns of a new tensor whose other columns are zero."""
    padded_NW.is_zero_padded = True  # type: ignore[attr-defined]
    return padded_NW[:, :width]


class _Trim(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, padded: torch.Tensor, width: int) -> torch.Tensor:
        ctx.shape, ctx.width = padded.shape, width
        # Detached, or the logits would be a view that can't be edited in place.
        return padded[..., :width].detach()

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> torch.Tensor:
        return tangents[0][..., : ctx.width]

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        (gradient,) = gradients
        base: Any = internals.base_of(gradient)
        may_share = getattr(base, "is_zero_padded", False) and not torch.is_grad_enabled()
        if may_share and base.numel() == ctx.shape.numel():
            padded = base.view(ctx.shape)
            starts_alike = gradient.storage_offset() == padded.storage_offset()
            if starts_alike and gradient.stride() == padded.stride():
                return padded, None
        return F.pad(gradient, (0, ctx.shape[-1] - ctx.width)), None
