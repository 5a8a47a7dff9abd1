"""The transformer as a member of its family. It casts and compiles its own parts."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from timetrial.common import generators
from timetrial.workloads import spec
from timetrial.workloads.lm import weights
from timetrial.workloads.lm.pytorch import loss, matmul
from timetrial.workloads.lm.pytorch.model import Transformer
from timetrial.workloads.lm.shape import HEAD_MULTIPLE, ModelShape
from timetrial.workloads.precision import Policy
from timetrial.workloads.pytorch import cpu, model
from timetrial.workloads.pytorch.adapter import Workload


class Model(model.Model):
    compiles_in_parts = True
    layer_types = frozenset(
        (torch.nn.Linear, torch.nn.RMSNorm, torch.nn.Embedding, torch.nn.ModuleList)
    )

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self.shape: ModelShape = workload.definition.model
        tensors = list(weights.tensor_specs(self.shape))
        self.param_shapes = {tensor.name: spec.ShapeTuple(tensor.shape) for tensor in tensors}
        self.param_types = {tensor.name: tensor.type for tensor in tensors}
        self.width, self._fused = self.shape.width, workload.execution.attention == "fused"
        self.attention_kernel = "sdpa" if self._fused else "reference"

    def build(self, words: Any) -> torch.nn.Module:
        is_planned = self.workload.device.type == "meta"
        return self.place(() if is_planned else weights.initial_weights(self.shape, words))

    def specimen(self) -> torch.nn.Module:
        module = self.place(())
        with generators.seeded(0):
            for parameter in module.parameters():
                parameter.detach().uniform_(-0.1, 0.1)
        return module

    def place(self, tensors: Iterable[tuple[str, np.ndarray]]) -> Any:
        """The model on this process's device, holding the given weights."""
        workload, policy = self.workload, self.workload.precision
        # A CPU's fp32 kernels don't mind an odd size, and padding costs a copy of the weight.
        pads = workload.platform == "gpu" or (policy.mode == "bf16" and cpu.has_bf16())
        multiple, remat = HEAD_MULTIPLE if pads else 1, workload.execution.remat
        with workload.device:
            module = Transformer(self.shape, policy, self._fused, remat, multiple)
        module.to(workload.device)
        for name, values in tensors:
            module.get_parameter(name).detach().copy_(torch.from_numpy(values))
        if workload.compiled:
            module.compile_parts()
        return module

    def forward(self, module: Any, batch: Any) -> torch.Tensor:
        return module(batch["inputs"])

    def evaluate(self, module: Any, batch: Any, policy: Policy) -> torch.Tensor:
        return module(batch["inputs"], policy)

    def losses(self, outputs: Any, targets: Any, label_smoothing: float) -> tuple[Any, None]:
        compiled = self.workload.compiled
        return loss.token_losses(outputs, targets, float(label_smoothing), compiled), None

    def weights_for(self, mask: Any, losses: Any) -> Any:
        """A mask with one axis is of positions."""
        return mask

    def scores(self, outputs: Any, batch: Any) -> dict[str, torch.Tensor]:
        return {"loss": self.losses(outputs, batch["targets"], 0.0)[0].sum(-1)}

    def activation(self, outputs: torch.Tensor) -> torch.Tensor:
        return outputs.float().softmax(-1)

    def is_output(self, param_key: str) -> bool:
        return param_key.endswith(("embed_tokens.weight", "lm_head.weight"))

    def linear(self, x: torch.Tensor, weight: torch.Tensor, policy: Policy) -> torch.Tensor:
        return matmul.dense(x, weight, policy)
