"""The parts that several families' models have. `jax.layers` mirrors it.

Shapes: B batch, T time, H heads, K head size, D width.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import checkpoint

from timetrial.workloads.execution import Execution
from timetrial.workloads.pytorch import cpu, numerics


def exact_matmul(x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """fp32 in every mode, since neither autocast nor TF32 touches a sum. For a small matrix."""
    if matrix.shape[1] > 1 and not torch.backends.cuda.matmul.allow_tf32:  # The mode is fp32.
        return x @ matrix
    return (x[..., None, :] * matrix.T).sum(-1)


class ExactLinear(nn.Linear):
    """For a small last layer whose outputs must not be rounded."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return exact_matmul(x, self.weight.T) + self.bias


def layer_norm(width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, eps=1e-6)


def add_table(module: nn.Module, name: str, values: np.ndarray) -> None:
    """A constant, which moves with the module and is in no checkpoint."""
    module.register_buffer(name, torch.tensor(values), persistent=False)


def laid_out_for_convolutions(images: torch.Tensor, execution: Execution) -> torch.Tensor:
    """Channels last, which the fast kernels want. Every later layer keeps that order in memory."""
    order = torch.contiguous_format if execution.plain else torch.channels_last
    # `contiguous` would leave one channel's strides as they are, and the order open.
    return images.to(memory_format=order)


def to_heads(x_BTD: torch.Tensor, heads: int) -> torch.Tensor:
    return torch.unflatten(x_BTD, -1, (heads, -1)).transpose(1, 2)


def attend(
    q_BHTK: torch.Tensor,
    k_BHTK: torch.Tensor,
    v_BHTK: torch.Tensor,
    execution: Execution,
    visible: torch.Tensor | None = None,
    dropout: nn.Dropout | None = None,
) -> torch.Tensor:
    """Returns (B, T, D). Each query must see a key."""
    rate = dropout.p if dropout is not None and dropout.training else 0.0
    fused = execution.attention == "fused"
    kernel: Any = F.scaled_dot_product_attention if fused else numerics.unfused_attention
    dtype, device = v_BHTK.dtype, v_BHTK.device
    parts = (q_BHTK.to(dtype), k_BHTK, v_BHTK)
    # CUDA's fused kernels take only a mask whose last stride is 1.
    visible = None if visible is None else visible.contiguous()
    may_widen = fused and not rate and not execution.plain
    if may_widen and cpu.attention_dtype(v_BHTK.shape, dtype, device) != dtype:
        with numerics.autocast(device, False):
            mixed_BHTK = kernel(*(part.float() for part in parts), visible).to(dtype)
    else:
        mixed_BHTK = kernel(*parts, visible, rate)
    return mixed_BHTK.transpose(1, 2).flatten(2)


def run_block(block: Callable[..., torch.Tensor], remat: bool, *inputs: Any) -> torch.Tensor:
    if remat and torch.is_grad_enabled():
        return checkpoint.checkpoint(block, *inputs, use_reentrant=False)
    return block(*inputs)
