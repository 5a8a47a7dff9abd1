"""What a family's PyTorch model provides."""

import abc
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from timetrial.common import patching
from timetrial.workloads import family
from timetrial.workloads.precision import Policy
from timetrial.workloads.pytorch import modules, numerics

if TYPE_CHECKING:
    from timetrial.workloads.pytorch.adapter import Workload


class Model(family.Model):
    """The defaults are for a module that leaves precision and compilation to `numerics`."""

    #: Whether a step may leave a parameter without a gradient, which DDP must be told.
    has_unused_parameters = False
    #: Whether it calls the LSTM kernel without an `nn.LSTM`.
    has_lstm = False
    #: Whether it compiles its blocks and its loss itself, each apart from the others.
    compiles_in_parts = False

    def __init__(self, workload: "Workload") -> None:
        self.workload = workload

    @abc.abstractmethod
    def build(self, words: Any) -> nn.Module:
        """On the workload's device, with the initial weights that the words stand for."""

    def specimen(self) -> nn.Module:
        """As `build`, with any weights that are quick to make."""
        return self.build(np.zeros(2, np.uint32))

    @abc.abstractmethod
    def forward(self, module: Any, batch: Any) -> Any:
        """`module` is the model, or whatever a plug-in has wrapped it in."""

    def finish(self, batch: Any) -> Any:
        """The batch that plug-ins get, from the host's compact one on the device."""
        return batch

    def agree_on(self, buffer: torch.Tensor) -> None:
        """Makes a copy of a running statistic the same on all ranks, for an eval."""
        torch.distributed.broadcast(buffer, 0)

    def bare(self, params: nn.Module) -> nn.Module:
        """What `evaluate` gets."""
        return modules.unwrap(params)

    def evaluate(self, module: Any, batch: Any, policy: Policy) -> Any:
        with patching.attributes(module.forward.setting, policy=policy):
            return self.forward(module, batch)

    def govern(self, module: nn.Module) -> nn.Module:
        workload = self.workload
        setting = numerics.Setting(workload.precision, workload.device, workload.compiled)
        numerics.govern(module, setting)
        return module

    def distribute(self, module: nn.Module) -> nn.Module:
        workload = self.workload
        return DistributedDataParallel(
            module,
            device_ids=[workload.device] if workload.platform == "gpu" else None,
            broadcast_buffers=False,
            gradient_as_bucket_view=True,
            # This also stops DDP from regrouping its buckets after a process's first step, which
            # changes the order of the sums over three or more ranks.
            find_unused_parameters=workload.execution.deterministic or self.has_unused_parameters,
        )

    def dense(self, a: np.ndarray, b: np.ndarray, policy: Policy) -> np.ndarray:
        x, weight = (torch.tensor(array, device=self.workload.device) for array in (a, b.T))
        return self.linear(x, weight, policy).float().cpu().numpy()

    def linear(self, x: torch.Tensor, weight: torch.Tensor, policy: Policy) -> torch.Tensor:
        with numerics.applying(policy, x.device):
            return F.linear(x, weight)
