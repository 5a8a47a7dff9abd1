"""The step of plain and of the peer: PyTorch's default AdamW, then a wait for the device."""

from typing import Any

import torch

from timetrial.workloads import spec
from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.pytorch.adapter import PyTorchWorkload


def get_batch_size(workload_name: str) -> None:
    """`bench` sets it."""


def init_optimizer_state(
    workload: spec.Workload, model_params: torch.nn.Module, *unused: Any
) -> spec.OptimizerState:
    return {"optimizer": torch.optim.AdamW(model_params.parameters(), lr=1e-4, weight_decay=0.1)}


def data_selection(workload: spec.Workload, input_queue: Any, *unused: Any) -> Any:
    return next(input_queue)


def mean_loss(
    workload: PyTorchWorkload, model: torch.nn.Module, batch: DeviceBatch
) -> torch.Tensor:
    outputs = workload.model.forward(model.train(), batch)
    losses = workload.loss_fn(batch["targets"], outputs, batch["weights"])
    return losses["summed"] / losses["n_valid_examples"]


def update_params(
    workload: PyTorchWorkload,
    current_param_container: torch.nn.Module,
    batch: dict[str, torch.Tensor],
    optimizer_state: spec.OptimizerState,
    **unused: Any,
) -> spec.UpdateReturn:
    optimizer_state["optimizer"].zero_grad()
    mean_loss(workload, current_param_container, batch).backward()
    optimizer_state["optimizer"].step()
    if workload.platform == "gpu":
        torch.cuda.synchronize()
    return optimizer_state, current_param_container, None
