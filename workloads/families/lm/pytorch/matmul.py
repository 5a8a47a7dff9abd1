"""A dense layer's matmul under each precision policy.

The casts are explicit, because autocast treats the CPU and CUDA differently.
"""

import torch
import torch.nn.functional as F

from timetrial.workloads.precision import MANTISSA_BITS, Policy
from timetrial.workloads.pytorch import cpu, rounding

# Below these, oneDNN's set-up and its copy of the weights cost more than it saves.
_ONEDNN_MIN_ROWS, _ONEDNN_MIN_WEIGHTS = 512, 2**14


def operand_dtype(policy: Policy) -> torch.dtype:
    return torch.bfloat16 if policy.mode == "bf16" else torch.float32


def dense(x: torch.Tensor, weight: torch.Tensor, policy: Policy) -> torch.Tensor:
    """`x @ weight.T`, in the operands' dtype."""
    if policy.realisation == "emulated_tf32":
        return _rounded_linear(x, weight, MANTISSA_BITS["tf32"])
    if policy.mode != "bf16":
        return _fp32_linear(x.float(), weight.float())
    if x.is_cpu and not cpu.has_bf16():
        # Products of bf16 values are exact in fp32, so this is what the instructions compute.
        return _rounded_linear(x, weight, MANTISSA_BITS["bf16"]).bfloat16()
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
    x, weight = (rounding.operand(operand, bits) for operand in (x, weight))
    return rounding.product(_fp32_linear(x, weight), bits)
