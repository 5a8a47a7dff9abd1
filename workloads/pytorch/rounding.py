"""Emulates a mode on a device that lacks it: an fp32 product whose operands keep fewer mantissa
bits, forward and backward."""

import functools
from typing import Any

import numpy as np
import torch

from timetrial.workloads.precision import MANTISSA_BITS
from timetrial.workloads.pytorch import internals

#: By `Policy.half`.
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, None: torch.float32}


def operand(x: torch.Tensor, mode: str) -> torch.Tensor:
    if mode == "fp16":  # Its range is short too. As on a GPU, the operand's gradient must fit it.
        return x.half().float()
    return internals.apply(_RoundValue, x.float(), MANTISSA_BITS[mode])


def product(y: torch.Tensor, mode: str) -> torch.Tensor:
    """In the type that the mode gives a product."""
    if mode == "fp16":
        return y.half()
    y = internals.apply(_RoundGradient, y, MANTISSA_BITS[mode])
    return y.bfloat16() if mode == "bf16" else y


def to_bits(x: torch.Tensor, kept_bits: int) -> torch.Tensor:
    """Rounds to the nearest value with that many mantissa bits, with ties to even."""
    # Inductor would drop a cast there and back.
    if kept_bits == MANTISSA_BITS["bf16"] and not torch.compiler.is_compiling():
        return x.bfloat16().float()
    bits, dropped = x.view(torch.int32), MANTISSA_BITS["fp32"] - kept_bits
    constant: Any = int if torch.compiler.is_compiling() else number
    rounded = (bits >> constant(dropped)).bitwise_and_(constant(1)).add_(bits)
    rounded.add_(constant(2 ** (dropped - 1) - 1))
    value = rounded.bitwise_and_(constant(-(2**dropped))).view(torch.float32)
    # The carry can turn a NaN into a zero. Adding x's own zero, or NaN, keeps it.
    return value + x.clamp(0.0, 0.0)  # In place, PyTorch 2.11 would compile a zero gradient.


@functools.lru_cache(maxsize=None, typed=True)
def number(value: float) -> torch.Tensor:
    """In 32 bits. An operator takes it faster than a Python number, on any device."""
    with torch.inference_mode(False):
        return torch.from_numpy(np.array(value, np.int32 if isinstance(value, int) else np.float32))


class _RoundValue(torch.autograd.Function):
    """Rounds an operand, and lets its gradient through."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: torch.Tensor, bits: int) -> torch.Tensor:
        return to_bits(x, bits)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.bits = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class _RoundGradient(_RoundValue):
    """Lets a product through and rounds its gradient, an operand of both backward matmuls."""

    @staticmethod
    def forward(x: torch.Tensor, bits: int) -> torch.Tensor:
        # Not `x` itself, which would make the logits a view that can't be edited in place.
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        if not (torch.is_grad_enabled() or torch.compiler.is_compiling()):
            return to_bits(gradient, ctx.bits), None
        return internals.apply(_RoundValue, gradient, ctx.bits), None
