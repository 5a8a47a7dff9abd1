"""The counts of what one PyTorch step does, and a bare matmul to compare with.

The counts repeat exactly, unlike timings. They come from the profiler, which unlike a dispatch mode
sees compiled code as it really runs. It can't see what a fused kernel reads, so the bytes are those
allocated: a lost fusion, a new copy or an upcast shows there.
"""

import collections
import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import profiler

from timetrial.runners.trials.setup import Setup
from timetrial.workloads.pytorch import flops, rounding
from timetrial.workloads.pytorch.adapter import PyTorchWorkload

_COLLECTIVE = re.compile(r"(?:gloo|nccl):(\w+)")
_FLOATS = {"float": ("f32", 4), "c10::BFloat16": ("bf16", 2), "c10::Half": ("f16", 2)}


def of_step(setup: Setup, step: Callable[[], object]) -> dict[str, Any]:
    activities = [profiler.ProfilerActivity.CPU]
    with profiler.profile(activities=activities, record_shapes=True, profile_memory=True) as run:
        step()
    events = run.profiler.kineto_results.events()
    return {
        "flops": sum(map(_flops, events)),
        "bytes_allocated": sum(max(0, e.nbytes()) for e in events if e.name() == "[memory]"),
        "collectives": _collectives(events),
    }


def _collectives(events: Sequence[Any]) -> list[dict[str, Any]]:
    """For each `kind` and `dtype`, the `count` of calls and their inputs' `bytes`."""
    sizes = collections.defaultdict(list)
    for event in events:
        match = _COLLECTIVE.fullmatch(event.name())
        # Integers are the runner's own messages, whose size varies.
        if match and event.dtypes() and event.dtypes()[0] in _FLOATS:
            dtype, width = _FLOATS[event.dtypes()[0]]
            sizes[match[1].replace("_", "-"), dtype].append(math.prod(event.shapes()[0]) * width)
    return [
        {"kind": kind, "dtype": dtype, "count": len(each), "bytes": sum(each)}
        for (kind, dtype), each in sorted(sizes.items())
    ]


def _flops(event: Any) -> int:
    if not event.name().startswith("aten::"):
        return 0
    # A tensor has only its shape there, and any other argument only its value.
    values = itertools.zip_longest(event.shapes(), event.concrete_inputs())
    arguments = [shape if value is None else value for shape, value in values]
    return flops.count(event.name().removeprefix("aten::"), arguments)[0]


def matmuls(workload: PyTorchWorkload, side: int) -> list[Callable[[], object]]:
    """Functions that multiply two squares and wait. An emulated mode multiplies in fp32."""
    policy = workload.precision
    half = policy.half if policy.realisation == policy.half else None
    a, b = torch.randn(2, side, side, device=workload.device).to(rounding.DTYPES[half])
    products = [lambda: F.linear(a, b)]
    if workload.platform == "cpu":  # Its convolutions are another library's, and may be faster.
        products.append(lambda: F.conv2d(a[None, None].permute(0, 3, 1, 2), b[..., None, None]))
    return [lambda product=product: product()[0, 0].cpu() for product in products]  # type: ignore[misc]
