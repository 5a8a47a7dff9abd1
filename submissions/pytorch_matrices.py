"""Which parameters Muon, SOAP and Shampoo treat as matrices, and how ranks share the work."""

import collections
import math
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
import torch.distributed as dist

from timetrial.workloads import pytorch_devices, spec
from timetrial.workloads.adapter import Adapter

_STACKED = {spec.ParameterType.ATTENTION_QKV: 3, spec.ParameterType.ATTENTION_KV: 2}
#: The numbers in one batch of matrices. More would only take memory.
BATCH_NUMBERS = 2**26


def split(workload: spec.Workload, model: torch.nn.Module) -> tuple[list[Any], list[Any]]:
    """The hidden layers' weights, each with the number of matrices that it stacks, and the rest."""
    hidden, rest = [], []
    tensors = cast(Adapter, workload).model.parameters.tensors
    for p, (name, tensor) in zip(model.parameters(), tensors.items(), strict=True):
        is_table = tensor.is_table or tensor.type == spec.ParameterType.EMBEDDING
        is_edge = is_table or workload.is_output_params(name)
        if p.requires_grad and p.ndim > 1 and 1 < len(p) < p.numel() and not is_edge:
            stacked = _STACKED.get(tensor.type, tensor.stacked)
            hidden.append((p, 1 if len(p) % stacked else stacked))
        elif p.requires_grad:
            rest.append(p)
    return hidden, rest


def map_shared(
    function: Callable[[list[Any]], torch.Tensor], matrices: list[Any], dtype: torch.dtype
) -> Iterator[tuple[list[Any], torch.Tensor]]:
    """Yields batches of matrices that all ranks hold, each with the result that one rank found.

    `function` takes matrices of one shape, and returns a contiguous stack of them in `dtype`.
    """
    ranks, rank = pytorch_devices.world_size(), pytorch_devices.rank()
    batches = _batches(matrices, ranks)
    # All of a rank's own work comes before the exchange, or the ranks would take turns.
    results = [
        function(batch)
        if owner == rank
        else batch[0].new_empty((len(batch), *batch[0].shape), dtype=dtype)
        for owner, batch in batches
    ]
    for (owner, batch), result in zip(batches, results, strict=True):
        if ranks > 1:
            dist.broadcast(result, owner)
        yield batch, result


def _batches(matrices: list[Any], ranks: int) -> list[tuple[int, list[Any]]]:
    """Batches of one shape, each with its rank. The costliest go first, to the least busy rank."""
    by_shape = collections.defaultdict(list)
    for matrix in matrices:
        by_shape[matrix.shape].append(matrix)
    batches = []
    for shape, alike in by_shape.items():
        count = ranks * math.ceil(len(alike) * shape.numel() / (ranks * BATCH_NUMBERS))
        batches += [alike[first::count] for first in range(min(count, len(alike)))]

    def cost(batch: list[torch.Tensor]) -> int:
        short, long = sorted(batch[0].shape)
        return len(batch) * short**2 * (2 * long + short)

    loads, owned = [0] * ranks, []
    for batch in sorted(batches, key=cost, reverse=True):
        owner = loads.index(min(loads))
        loads[owner] += cost(batch)
        owned.append((owner, batch))
    return owned
