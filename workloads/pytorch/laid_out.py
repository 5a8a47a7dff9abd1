"""The PyTorch model of a family that describes its parameters with a `Layout`."""

import abc
import contextlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from timetrial.common import generators
from timetrial.workloads import laid_out, spec
from timetrial.workloads.pytorch import losses, model
from timetrial.workloads.pytorch.adapter import Workload


class Model(laid_out.Model, model.Model):
    ready_made = losses
    layer_types = frozenset(
        (
            *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d, nn.Embedding),
            *(nn.LayerNorm, nn.BatchNorm2d, nn.Dropout, nn.Dropout2d),
            *(nn.ReLU, nn.LeakyReLU, nn.Sequential, nn.ModuleList),
        )
    )

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self._read_layout(workload)
        tensors = self.layout.tensors
        self.param_shapes = {name: spec.ShapeTuple(each.shape) for name, each in tensors.items()}
        self.param_types = {name: each.type for name, each in tensors.items()}
        if hasattr(self.shape, "heads"):
            is_fused = workload.execution.attention == "fused"
            self.attention_kernel = "sdpa" if is_fused else "reference"

    @abc.abstractmethod
    def network(self) -> nn.Module:
        """With the layout's parameters, in its order, at any values."""

    def build(self, words: Any) -> nn.Module:
        is_planned = self.workload.device.type == "meta"
        return self.place(() if is_planned else self.layout.initial_weights(words))

    def specimen(self) -> nn.Module:
        """The layers' own initial weights, since the layout's may have zeros that hide a part."""
        return self.place(())

    def place(self, tensors: Iterable[tuple[str, np.ndarray]]) -> nn.Module:
        """The model on this process's device, holding the given weights."""
        device = self.workload.device
        with generators.seeded(0), device if device.type == "meta" else contextlib.nullcontext():
            module = self.network()
        for name, values in tensors:
            module.get_parameter(name).detach().copy_(torch.from_numpy(values))
        return self.govern(module.to(device))

    def forward(self, module: Any, batch: Any) -> Any:
        return module(batch["inputs"])

    def mean_loss(self, params: nn.Module, batch: Any) -> torch.Tensor:
        """For `bench`'s stock step."""
        outputs = self.forward(params.train(), batch)
        losses = self.workload.loss_fn(batch["targets"], outputs, batch["weights"])
        return losses["summed"] / losses["n_valid_examples"]

    def in_fp32(self, array: torch.Tensor) -> torch.Tensor:
        return array.float()

    def is_output(self, param_key: str) -> bool:
        name = param_key.removeprefix("_orig_mod.").removeprefix("module.")
        return name.rpartition(".")[0] == self.layout.output_name
