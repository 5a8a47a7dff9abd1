"""A peer of an image classifier: one of transformers', built from a configuration."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from timetrial.workloads.vision import pytorch


class Model(pytorch.Model):
    def place(self, tensors: Iterable[tuple[str, np.ndarray]]) -> nn.Module:
        """With its own initial weights, and compiled if ours would be."""
        module = self.network().to(self.workload.device)
        if self.workload.compiled:
            module.compile()
        return module

    def forward(self, module: Any, batch: Any) -> torch.Tensor:
        workload = self.workload
        with torch.autocast(
            workload.device.type, torch.bfloat16, workload.precision.mode == "bf16"
        ):
            return module(pixel_values=batch["inputs"]).logits
