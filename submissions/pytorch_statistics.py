"""The norms' running statistics for weights other than those that training ran, in PyTorch."""

from collections.abc import Sequence
from typing import cast

import torch
import torch.distributed as dist

from timetrial.common import generators
from timetrial.submissions import pytorch_gradients
from timetrial.submissions.recipe import Batch
from timetrial.workloads import pytorch_devices, spec
from timetrial.workloads.adapter import Adapter
from timetrial.workloads.pytorch import internals, modules

_Tensors = dict[str, torch.Tensor]


def copy_of(batch: Batch) -> Batch:
    """A model may edit its inputs in place."""
    return internals.map_tensors(torch.clone, batch)


@torch.no_grad()
def measure(
    workload: spec.Workload,
    model: torch.nn.Module,
    batches: Sequence[Batch],
    dropout_rate: float | None,
    rates: _Tensors,
) -> _Tensors:
    """The mean over all ranks' batches of what each running statistic is an average of.

    A pass moves a statistic part of the way to the batch's. That part is measured once and kept in
    `rates`, so any kind of norm will do, at any momentum. The model stays as it is.
    """
    own, bare = cast(Adapter, workload), modules.unwrap(model)
    old = modules.statistics(bare)
    shifts = {name: torch.zeros_like(x) for name, x in old.items()}
    counts = {name: x.new_zeros(1) for name, x in old.items()}

    def after(start: _Tensors, part: Batch, number: int) -> _Tensors:
        own.random_passes = number  # With the same number a pass makes the same draws.
        with modules.spare_buffers(bare), generators.seeded(number):
            modules.load_buffers(bare, start)
            for name, buffer in modules.buffers(bare).items():
                if name.endswith("num_batches_tracked"):  # Without a momentum it sets the rate.
                    buffer.zero_()
            train = spec.ForwardPassMode.TRAIN
            workload.model_fn(model, copy_of(part), None, train, None, True, dropout_rate)
            return modules.statistics(bare)

    parts = (part for batch in batches for part in pytorch_gradients.micro_batches(own, batch))
    # Compiling a pass without gradients would cost more than it could save.
    with torch.compiler.set_stance("force_eager"):
        for number, part in enumerate(parts):
            new = after({}, part, number)
            moved = [name for name in old if (new[name] != old[name]).any()]
            if gaps := {name: old[name].abs() + 1 for name in moved if name not in rates}:
                other = after({name: old[name] + gap for name, gap in gaps.items()}, part, number)
                rates |= {name: 1 - (other[name] - new[name]) / gap for name, gap in gaps.items()}
            for name in moved:
                shifts[name] += torch.where(
                    rates[name] > 0, (new[name] - old[name]) / rates[name], 0
                )
                counts[name] += 1
    if pytorch_devices.world_size() > 1:
        # Each rank has its own running statistics, so the sums must be of the values.
        for name, x in old.items():
            sums = torch.cat(((shifts[name] + counts[name] * x).flatten(), counts[name]))
            dist.all_reduce(sums)
            shifts[name], counts[name] = sums[:-1].view_as(x) - sums[-1] * x, sums[-1:]
    found = {name: x + shifts[name] / counts[name].clamp(min=1)[0] for name, x in old.items()}
    return {name: x if "mean" in name.rpartition(".")[2] else x.abs() for name, x in found.items()}


@torch.no_grad()
def exchange(model: torch.nn.Module, statistics: _Tensors) -> _Tensors:
    """Gives the model these, and returns those that it had."""
    buffers = modules.statistics(modules.unwrap(model))
    old = {name: buffers[name].clone() for name in statistics}
    for name, values in statistics.items():
        buffers[name].copy_(values)
    return old
