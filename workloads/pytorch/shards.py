"""Tensors whose rows are split among the ranks, as `--sharding=fsdp` leaves the parameters."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from timetrial.workloads import pytorch_devices


def is_sharded(tensor: Any) -> bool:
    return isinstance(tensor, DTensor)


def mesh_of(model: nn.Module) -> DeviceMesh | None:
    """None if every rank has the whole model."""
    return next((p.device_mesh for p in model.parameters() if isinstance(p, DTensor)), None)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's numbers, in the tensor's own memory."""
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def span(length: int, rank: int, ranks: int) -> range:
    """A rank's part of an axis. The last ranks may have less, or nothing."""
    most = -(-length // ranks)
    return range(length)[rank * most : (rank + 1) * most]


def offset(tensor: torch.Tensor) -> int:
    """How many of the whole tensor's numbers come before this rank's rows."""
    if not is_sharded(tensor):
        return 0
    rows = span(len(tensor), pytorch_devices.rank(), pytorch_devices.world_size())
    return rows.start * tensor.shape[1:].numel()


def split_like(p: Any, tensor: torch.Tensor) -> torch.Tensor:
    """A whole tensor, split by rows among a parameter's ranks. A split one stays as it is."""
    if is_sharded(tensor):
        return tensor
    rows = span(len(tensor), pytorch_devices.rank(), pytorch_devices.world_size())
    own = tensor[rows.start : rows.stop].clone(memory_format=torch.contiguous_format)
    strides = torch.empty(tensor.shape, device="meta").stride()
    return DTensor.from_local(own, p.device_mesh, p.placements, shape=tensor.shape, stride=strides)


def map_whole(
    function: Callable[[torch.Tensor], torch.Tensor],
    tensors: Sequence[torch.Tensor],
    sent_as: torch.dtype,
    most_numbers: int,
) -> Iterator[torch.Tensor]:
    """Applies a function that needs whole tensors, each tensor's on one rank.

    Args:
        function: takes a stack of tensors, each flattened to a matrix, and keeps the stack's shape.
        tensors: of one shape, and split by rows.
        sent_as: the type in which `function` gets them.
        most_numbers: the limit of a stack of more than one tensor.

    Yields:
        This rank's rows of each tensor's result, in order.
    """
    ranks, rank, shape = pytorch_devices.world_size(), pytorch_devices.rank(), tensors[0].shape
    rows, columns = len(span(shape[0], 0, ranks)), shape[1:].numel()
    per_round = ranks * max(1, most_numbers // shape.numel())
    for first in range(0, len(tensors), per_round):
        parts = [local(tensor) for tensor in tensors[first : first + per_round]]
        each, own = -(-len(parts) // ranks), len(span(len(parts), rank, ranks))
        sent = parts[0].new_zeros((ranks * each, rows, columns), dtype=sent_as)
        for slot, part in zip(sent, parts, strict=False):
            slot[: len(part)] = part.flatten(1)
        whole = _exchanged(sent).unflatten(0, (ranks, each)).transpose(0, 1).flatten(1, 2)
        if own:
            whole[:own, : shape[0]] = function(whole[:own, : shape[0]])
        results = _exchanged(whole.unflatten(1, (ranks, rows)).transpose(0, 1).flatten(0, 1))
        for slot, part in zip(results, parts, strict=False):
            yield slot[: len(part)].view(part.shape)


def _exchanged(sent: torch.Tensor) -> torch.Tensor:
    """The nth part of the first axis goes to rank n, and the nth part of the result is from it."""
    if pytorch_devices.world_size() == 1:
        return sent
    received = sent.new_empty(sent.shape)
    dist.all_to_all_single(received, sent.contiguous())
    return received
