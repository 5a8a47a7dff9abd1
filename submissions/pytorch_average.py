"""The moving average of the weights in PyTorch. During an eval it swaps places with them."""

import torch

from timetrial.submissions import pytorch_statistics, recent_batches
from timetrial.submissions.recipe import Batch
from timetrial.submissions.weight_average import Average, Operations
from timetrial.workloads import pytorch_devices, spec


def _trained(model: torch.nn.Module) -> list[torch.Tensor]:
    return [p.detach() for p in model.parameters() if p.requires_grad]


def _start(model: torch.nn.Module) -> Average:
    return {"weights": [p.clone() for p in _trained(model)], "is_swapped": False, "batches": []}


def _add(average: Average, model: torch.nn.Module, share: float) -> None:
    torch._foreach_lerp_(average["weights"], _trained(model), share)


def _swap(average: Average, model: torch.nn.Module) -> None:
    """By value, since an optimizer may hold views of the parameters."""
    for kept, p in zip(average["weights"], _trained(model), strict=True):
        held = p.clone()
        p.copy_(kept)
        kept.copy_(held)
    average["is_swapped"] = not average["is_swapped"]


def _for_step(
    average: Average,
    workload: spec.Workload,
    model: torch.nn.Module,
    model_state: spec.ModelAuxiliaryState,
    batch: Batch,
) -> spec.ModelInitState:
    if average["is_swapped"]:
        _swap(average, model)
    if statistics := average.pop("trained_statistics", None):
        pytorch_statistics.exchange(model, statistics)
    if recent_batches.are_needed(workload):
        copy, processes = pytorch_statistics.copy_of(batch), pytorch_devices.world_size()
        average["batches"] = recent_batches.extended(average["batches"], copy, processes)
    return model, model_state


def _for_eval(
    average: Average,
    workload: spec.Workload,
    model: torch.nn.Module,
    model_state: spec.ModelAuxiliaryState,
    dropout_rate: float | None,
    rng: spec.RandomState,
) -> spec.ModelInitState:
    _swap(average, model)
    if batches := average["batches"]:
        rates = average.setdefault("rates_of_statistics", {})
        found = pytorch_statistics.measure(workload, model, batches, dropout_rate, rates)
        average["trained_statistics"] = pytorch_statistics.exchange(model, found)
    return model, model_state


OPERATIONS = Operations(_start, _add, _for_step, _for_eval)
