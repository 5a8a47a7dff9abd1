"""PyTorch's ways to multiply two squares in a mode. Each waits for its result."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from timetrial.workloads.pytorch import cpu
from timetrial.workloads.pytorch.adapter import Workload


def ways(workload: Workload, side: int) -> list[Callable[[], object]]:
    """An emulated mode multiplies in fp32."""
    is_bf16 = workload.precision.mode == "bf16" and (workload.platform == "gpu" or cpu.has_bf16())
    a, b = torch.randn(2, side, side, device=workload.device).to(
        torch.bfloat16 if is_bf16 else torch.float32
    )
    products = [lambda: F.linear(a, b)]
    if workload.platform == "cpu":  # Its convolutions are another library's, and may be faster.
        products.append(lambda: F.conv2d(a[None, None].permute(0, 3, 1, 2), b[..., None, None]))
    return [lambda product=product: product()[0, 0].cpu() for product in products]  # type: ignore[misc]
