"""A dense layer's matmul under each precision policy.

The casts are explicit, because autocast treats the CPU and CUDA differently.
"""

import torch
import torch.nn.functional as F

from timetrial.workloads.precision import Policy
from timetrial.workloads.pytorch import cpu, quantised, rounding

# Below these, oneDNN's set-up and its copy of the weights cost more than it saves.
_ONEDNN_MIN_ROWS, _ONEDNN_MIN_WEIGHTS = 512, 2**14


def operand_dtype(policy: Policy) -> torch.dtype:
    return rounding.DTYPES[policy.half]


def dense(
    x: torch.Tensor, weight: torch.Tensor, policy: Policy, may_cover: bool = True
) -> torch.Tensor:
    """`x @ weight.T`, in the operands' dtype."""
    if may_cover and policy.recipe and policy.recipe.fits(weight.shape):
        return quantised.linear(x, weight, policy)
    if policy.realisation == "emulated_tf32":
        return _rounded_linear(x, weight, "tf32")
    if policy.half is None:
        return _fp32_linear(x.float(), weight.float())
    if x.is_cpu and not cpu.multiplies(policy.half):
        # Products of 16-bit values are exact in fp32, so this is what the instructions compute.
        return _rounded_linear(x, weight, policy.half)
    return F.linear(x.to(operand_dtype(policy)), weight.to(operand_dtype(policy)))


def _fp32_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    is_large = x.numel() >= _ONEDNN_MIN_ROWS * x.shape[-1] and weight.numel() >= _ONEDNN_MIN_WEIGHTS
    if not (x.is_cpu and is_large and cpu.prefers_onednn()):
        return F.linear(x, weight)
    # A 1 x 1 convolution is the same product, and the one public way to oneDNN's fp32 kernels.
    image = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
    return F.conv2d(image, weight[..., None, None]).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def _rounded_linear(x: torch.Tensor, weight: torch.Tensor, mode: str) -> torch.Tensor:
    """An fp32 matmul whose operands are rounded to the mode, forward and backward."""
    x, weight = (rounding.operand(operand, mode) for operand in (x, weight))
    return rounding.product(_fp32_linear(x, weight), mode)
