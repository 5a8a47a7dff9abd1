"""The loss and gradients of a batch in PyTorch, with support for `--micro_batch_size`."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
import torch.distributed as dist

from timetrial.common import trees
from timetrial.workloads import pytorch_devices, spec
from timetrial.workloads.adapter import Adapter
from timetrial.workloads.pytorch.adapter import PyTorchWorkload

__all__ = ["gradients", "loss_and_gradients"]


def gradients(
    workload: spec.Workload,
    params: torch.nn.Module,
    model_state: spec.ModelAuxiliaryState,
    batch: Mapping[str, spec.Tensor],
    rng: spec.RandomState,
    *,
    label_smoothing: float = 0.0,
    dropout_rate: float | None = None,
) -> tuple[torch.Tensor, dict[str, torch.Tensor], spec.ModelAuxiliaryState]:
    """Returns the global batch's mean loss, its gradients by name, and the model state.

    The gradients are also each parameter's `.grad`, where they replace earlier ones. A frozen
    parameter has none. With `--micro_batch_size`, each device takes that many examples at a time,
    and the ranks exchange gradients once, after the last. In fp16 the loss is scaled, and the
    gradients are scaled back. If they overflow, the call may end the plug-in's step.
    """
    loss = _backward(workload, params, batch, rng, label_smoothing, dropout_rate)
    named = ((name.removeprefix("module."), p.grad) for name, p in params.named_parameters())
    return loss, {name: gradient for name, gradient in named if gradient is not None}, model_state


def loss_and_gradients(
    workload: spec.Workload,
    params: torch.nn.Module,
    batch: Mapping[str, spec.Tensor],
    rng: spec.RandomState,
    label_smoothing: float = 0.0,
) -> torch.Tensor:
    """As `gradients`, and returns only the loss."""
    return _backward(workload, params, batch, rng, label_smoothing, None)


def _backward(workload: spec.Workload, params: torch.nn.Module, *arguments: Any) -> torch.Tensor:
    own = cast(PyTorchWorkload, workload)
    run: Callable[[float], torch.Tensor] = functools.partial(
        _scaled_backward, own, params, *arguments
    )
    return own.loss_scale.backward(params, run) if own.loss_scale else run(1.0)


def _scaled_backward(
    workload: Adapter,
    params: Any,
    batch: Mapping[str, spec.Tensor],
    rng: spec.RandomState,
    smoothing: float,
    dropout_rate: float | None,
    scale: float,
) -> torch.Tensor:
    first = trees.leaves(batch["targets"])[0]
    rows, total, count = len(first), *torch.zeros(2, device=first.device)
    parts = micro_batches(workload, batch)
    params.zero_grad(set_to_none=True)
    for part in parts:
        hold_back = part is not parts[-1] and hasattr(params, "no_sync")
        with params.no_sync() if hold_back else contextlib.nullcontext():
            train = spec.ForwardPassMode.TRAIN
            outputs, _ = workload.model_fn(params, part, None, train, rng, True, dropout_rate)
            losses = workload.loss_fn(part["targets"], outputs, part.get("weights"), smoothing)
            del outputs  # The largest tensor of the step: let the backward pass free it.
            # The divisor if every target counts. Whether they do is known only after the last pass.
            most = rows * losses["per_example"][0].numel()
            loss = losses["summed"] / most
            (loss if scale == 1 else loss * scale).backward()
        total, count = total + loss.detach(), count + losses["n_valid_examples"]
    found = [p.grad for p in params.parameters() if p.grad is not None]
    if scale != 1:
        torch._foreach_mul_(found, 1 / scale)
    if batch.get("weights") is None and not workload.model.loss.ignores_targets:
        return _mean_over_ranks(total)
    total, count = _mean_over_ranks(torch.stack((total, count)))
    correction = torch.where(count > 0, most / count, 0)
    torch._foreach_mul_(found, correction)
    return total * correction


def micro_batches(workload: Adapter, batch: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    rows, size = len(trees.leaves(batch["targets"])[0]), workload.read_micro_batch_size()
    if size is None or size >= rows:
        return [batch]
    return [_rows(batch, slice(start, start + size), rows) for start in range(0, rows, size)]


def _rows(batch: Mapping[str, Any], rows: slice, count: int) -> dict[str, Any]:
    """What a plug-in has added to the batch needn't have a row for each example."""
    return trees.apply(lambda x: x[rows] if getattr(x, "shape", ())[:1] == (count,) else x, batch)


def _mean_over_ranks(value: torch.Tensor) -> torch.Tensor:
    if pytorch_devices.world_size() > 1:
        dist.all_reduce(value)
        value /= pytorch_devices.world_size()
    return value
