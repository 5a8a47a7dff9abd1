"""A dense layer's matmul under each precision policy.

The casts are explicit, because autocast treats the CPU and CUDA differently.
"""

from typing import Any

import torch
import torch.nn.functional as F

from timetrial.workloads.lm.pytorch import cpu
from timetrial.workloads.precision import Policy

_FP32_BITS, _TF32_BITS, _BF16_BITS = 23, 10, 7  # Of the mantissa.
# Below these, oneDNN's set-up and its copy of the weights cost more than it saves.
_ONEDNN_MIN_ROWS, _ONEDNN_MIN_WEIGHTS = 512, 2**14


def operand_dtype(policy: Policy) -> torch.dtype:
    return torch.bfloat16 if policy.mode == "bf16" else torch.float32


def dense(x: torch.Tensor, weight: torch.Tensor, policy: Policy) -> torch.Tensor:
    """`x @ weight.T`, in the operands' dtype."""
    if policy.realisation == "emulated_tf32":
        return _rounded_linear(x, weight, _TF32_BITS)
    if policy.mode != "bf16":
        return _fp32_linear(x.float(), weight.float())
    if x.is_cpu and not cpu.has_bf16():
        # Products of bf16 values are exact in fp32, so this is what the instructions compute.
        return _rounded_linear(x, weight, _BF16_BITS).bfloat16()
    return F.linear(x.bfloat16(), weight.bfloat16())


def _fp32_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    is_large = x.numel() >= _ONEDNN_MIN_ROWS * x.shape[-1] and weight.numel() >= _ONEDNN_MIN_WEIGHTS
    if not (x.is_cpu and is_large and cpu.prefers_onednn()):
        return F.linear(x, weight)
    # A 1 x 1 convolution is the same product, and the one public way to oneDNN's fp32 kernels.
    image = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
    return F.conv2d(image, weight[..., None, None]).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def _rounded_linear(x: torch.Tensor, weight: torch.Tensor, bits: int) -> torch.Tensor:
    """An fp32 matmul whose operands keep `bits` mantissa bits, forward and backward."""
    x, weight = (_RoundValue.apply(operand.float(), bits) for operand in (x, weight))
    return _RoundGradient.apply(_fp32_linear(x, weight), bits)


def round_to_tf32(x: torch.Tensor) -> torch.Tensor:
    return _round(x, _TF32_BITS)


def _round(x: torch.Tensor, kept_bits: int) -> torch.Tensor:
    """Rounds to the nearest value with that many mantissa bits, with ties to even."""
    # Inductor would drop a cast there and back.
    if kept_bits == _BF16_BITS and not torch.compiler.is_compiling():
        return x.bfloat16().float()
    bits, dropped = x.view(torch.int32), _FP32_BITS - kept_bits
    rounded = (bits >> dropped).bitwise_and_(1).add_(bits).add_(2 ** (dropped - 1) - 1)
    value = rounded.bitwise_and_(-(2**dropped)).view(torch.float32)
    # The carry can turn a NaN into a zero. Adding x's own zero, or NaN, keeps it.
    return value.add_(x.clamp(0.0, 0.0))


class _RoundValue(torch.autograd.Function):
    """Rounds an operand, and lets its gradient through."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: torch.Tensor, bits: int) -> torch.Tensor:
        return _round(x, bits)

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
        return _RoundValue.apply(gradient, ctx.bits), None
