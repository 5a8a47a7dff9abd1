"""The loss and gradients of a batch in PyTorch, with support for `--micro_batch_size`."""

import contextlib
from collections.abc import Mapping
from typing import cast

import torch
import torch.distributed as dist

from timetrial.workloads import pytorch_devices, spec
from timetrial.workloads.lm.workload import LmWorkload

__all__ = ["loss_and_gradients"]


def loss_and_gradients(
    workload: spec.Workload,
    params: torch.nn.Module,
    batch: Mapping[str, spec.Tensor],
    rng: spec.RandomState,
    label_smoothing: float = 0.0,
) -> torch.Tensor:
    """Returns the global batch's mean loss per token, and leaves its gradient in each `.grad`.

    Earlier gradients are dropped. With `--micro_batch_size`, each device takes that many sequences
    at a time, and the ranks exchange gradients once, after the last.
    """
    inputs, targets, weights = batch["inputs"], batch["targets"], batch.get("weights")
    size = cast(LmWorkload, workload).read_micro_batch_size() or len(inputs)
    tokens = targets.numel() if weights is None else _mean_over_ranks(weights.sum().float())
    params.zero_grad(set_to_none=True)
    total = torch.zeros((), device=inputs.device)
    for start in range(0, len(inputs), size):
        rows = slice(start, start + size)
        hold_back = rows.stop < len(inputs) and hasattr(params, "no_sync")
        with cast(spec.Tensor, params).no_sync() if hold_back else contextlib.nullcontext():
            logits, _ = workload.model_fn(
                params, {"inputs": inputs[rows]}, None, spec.ForwardPassMode.TRAIN, rng, True
            )
            mask = None if weights is None else weights[rows]
            loss = workload.loss_fn(targets[rows], logits, mask, label_smoothing)["summed"] / tokens
            del logits  # The largest tensor of the step: let the backward pass free it.
            loss.backward()
        total += loss.detach()
    return _mean_over_ranks(total)


def _mean_over_ranks(value: torch.Tensor) -> torch.Tensor:
    if pytorch_devices.world_size() > 1:
        dist.all_reduce(value)
        value /= pytorch_devices.world_size()
    return value
