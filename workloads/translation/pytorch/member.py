"""The encoder-decoder as a member of its family."""

from typing import Any

from torch import nn

from timetrial.workloads.precision import Policy
from timetrial.workloads.pytorch import laid_out, numerics
from timetrial.workloads.translation import model as shared
from timetrial.workloads.translation.pytorch.network import Transformer


class Model(shared.Model, laid_out.Model):
    def network(self) -> nn.Module:
        return Transformer(self.shape, self.workload.execution)

    def forward(self, module: Any, batch: Any) -> Any:
        return module({key: batch[key] for key in batch if key.startswith(("inputs", "targets"))})

    def evaluate(self, module: Any, batch: Any, policy: Policy) -> Any:
        with numerics.applying(policy, self.workload.device):
            translations = module.translate(batch["inputs"], self.shape.length)
        return super().evaluate(module, batch, policy), translations
