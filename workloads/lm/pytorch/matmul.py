"""A dense layer's matmul under each precision policy.

The casts are explicit, because autocast treats the CPU and CUDA differently.
"""

from typing import Any

import torch
import torch.nn.functional as F

from timetrial.workloads.precision import Policy

_DROPPED_BITS = 13  # fp32 keeps 23 mantissa bits, and TF32 keeps 10.


def operand_dtype(policy: Policy) -> torch.dtype:
    return torch.bfloat16 if policy.mode == "bf16" else torch.float32


def dense(x: torch.Tensor, weight: torch.Tensor, policy: Policy) -> torch.Tensor:
    """`x @ weight.T`, in the operands' dtype."""
    x, weight = x.to(operand_dtype(policy)), weight.to(operand_dtype(policy))
    if policy.realisation == "emulated_tf32":
        return _RoundGradient.apply(F.linear(_RoundValue.apply(x), _RoundValue.apply(weight)))
    return F.linear(x, weight)


def round_to_tf32(x: torch.Tensor) -> torch.Tensor:
    """Rounds to the nearest TF32 value, with ties to even."""
    bits = x.view(torch.int32)
    rounded = (bits >> _DROPPED_BITS).bitwise_and_(1).add_(bits).add_(2 ** (_DROPPED_BITS - 1) - 1)
    value = rounded.bitwise_and_(-(2**_DROPPED_BITS)).view(torch.float32)
    # The carry can turn a NaN into a zero. Adding x's own zero, or NaN, keeps it.
    return value.add_(x.clamp(0.0, 0.0))


class _RoundValue(torch.autograd.Function):
    """Rounds an operand, and lets its gradient through."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: torch.Tensor) -> torch.Tensor:
        return round_to_tf32(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing is needed for the backward pass."""

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


class _RoundGradient(_RoundValue):
    """Lets a product through and rounds its gradient, an operand of both backward matmuls."""

    @staticmethod
    def forward(x: torch.Tensor) -> torch.Tensor:
        # Not `x` itself, which would make the logits a view that can't be edited in place.
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return _RoundValue.apply(gradient)
