"""What one PyTorch step does, in figures that repeat exactly where timings don't.

They come from the profiler, which unlike a dispatch mode sees compiled code as it really runs. It
can't see what a fused kernel reads, so the bytes are those allocated: a lost fusion, a new copy or
an upcast shows there.
"""

import collections
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from torch import profiler

from timetrial.runners.trial_setup import Setup

# The place of the left operand among each matmul's arguments.
_MATMULS = {"aten::mm": 0, "aten::bmm": 0, "aten::addmm": 1, "aten::baddbmm": 1}
_ATTENTION = re.compile(r"aten::_scaled_dot_product_(flash|efficient|cudnn)_attention\w*")
_COLLECTIVE = re.compile(r"(?:gloo|nccl):(\w+)")
_FLOATS = {"float": ("f32", 4), "c10::BFloat16": ("bf16", 2), "c10::Half": ("f16", 2)}


def of_step(setup: Setup, step: Callable[[], object]) -> dict[str, Any]:
    activities = [profiler.ProfilerActivity.CPU]
    with profiler.profile(activities=activities, record_shapes=True, profile_memory=True) as run:
        step()
    events = run.profiler.kineto_results.events()
    return {
        "flops": sum(_flops(event.name(), event.shapes()) for event in events),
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


def _flops(name: str, shapes: list[list[int]]) -> int:
    if name in _MATMULS:
        left, right = shapes[_MATMULS[name] :][:2]
        return 2 * math.prod(left) * right[-1]
    if _ATTENTION.fullmatch(name):
        # The first argument has the query's shape. The backward pass computes the scores again.
        return (10 if name.endswith("backward") else 4) * math.prod(shapes[0]) * shapes[0][-2]
    return 0
