"""Trains on an objective that couples a batch's examples, as one device would, on several ranks.

Every rank computes the objective of the whole global batch, with the same random numbers, and
keeps its own rows' losses. DDP's mean of the ranks' gradients is then the global batch's. So that
the ranks still share the work, each runs a `Split` layer on its own rows, and gathers the results.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.pytorch import internals, modules, numerics, recomputation

_splitting = [False]


def run(objective: Callable[[DeviceBatch], torch.Tensor], batch: DeviceBatch) -> torch.Tensor:
    """Takes this rank's rows, and returns their losses."""
    whole = internals.map_tensors(_gathered, dict(batch))
    with recomputation.repeating(functools.partial(_set_splitting, True)):
        return _own_rows(objective(whole))


def count_rows(arguments: Any) -> int | None:
    """The first axis that all tensors among the arguments have, if they agree."""
    sizes = {len(x) for x in internals.tree_leaves(arguments) if torch.is_tensor(x) and x.ndim}
    return sizes.pop() if len(sizes) == 1 else None


class Split:
    """Takes the place of the `forward` of a layer that treats each row by itself."""

    def __init__(self, layer: nn.Module, compiled: bool) -> None:
        self.layer, self.compiled = layer, compiled

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = type(self.layer).forward
        forward = numerics.compiled(forward) if self.compiled else forward
        rows = count_rows((args, kwargs))
        if not _splitting[-1] or not rows or rows % dist.get_world_size():
            return forward(self.layer, *args, **kwargs)
        args, kwargs = internals.map_tensors(_own_rows, (args, kwargs))
        device = next(x.device for x in internals.tree_leaves((args, kwargs)) if torch.is_tensor(x))
        seed = int(torch.randint(2**48, (), device="cpu")) + dist.get_rank()  # Its own dropout.
        with (
            recomputation.repeating(functools.partial(_set_splitting, False)),
            modules.seeded_torch(seed, device),
        ):
            outputs = forward(self.layer, *args, **kwargs)
        return internals.map_tensors(_gathered, outputs)


@contextlib.contextmanager
def _set_splitting(splits: bool) -> Iterator[None]:
    _splitting.append(splits)
    try:
        yield
    finally:
        _splitting.pop()


def _own_rows(x: torch.Tensor) -> torch.Tensor:
    return x.tensor_split(dist.get_world_size())[dist.get_rank()] if x.ndim else x


def _gathered(x: torch.Tensor) -> torch.Tensor:
    return _Gather.apply(x) if x.ndim else x


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        whole = x.new_empty(dist.get_world_size() * len(x), *x.shape[1:])
        dist.all_gather(list(whole.tensor_split(dist.get_world_size())), x.contiguous())
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(total := gradient.clone(memory_format=torch.contiguous_format))
        return _own_rows(total)
