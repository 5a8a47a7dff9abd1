"""What a family's `pytorch_model` returns."""

import dataclasses
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from timetrial.workloads.losses import Outputs
from timetrial.workloads.model import DeviceBatch, Model
from timetrial.workloads.precision import Policy
from timetrial.workloads.pytorch import numerics, quantised

_STOCK_LAYERS = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d, nn.Embedding),
    *(nn.LayerNorm, nn.RMSNorm, nn.BatchNorm2d, nn.Dropout, nn.Dropout2d),
    *(nn.ReLU, nn.LeakyReLU, nn.Sequential, nn.ModuleList),
)


def _linear(x: torch.Tensor, weight: torch.Tensor, policy: Policy) -> torch.Tensor:
    if policy.recipe:
        return quantised.linear(x, weight, policy)
    with numerics.applying(policy, x.device):
        return F.linear(x, weight)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PyTorchModel(Model):
    #: Makes a new module. The adapter seeds the global generators first.
    network: Callable[[], nn.Module]
    #: Whether the module keeps the weights that it is made with. Otherwise it gets the initial
    #: weights of `parameters`, which are the same in JAX.
    has_own_weights: bool = False
    #: Calls the module, or whatever a plug-in has wrapped it in, on a batch.
    forward: Callable[[nn.Module, DeviceBatch], Outputs] = lambda module, b: module(b["inputs"])
    #: Makes the batch that plug-ins get, on the device, from the host's compact one.
    preprocess: Callable[[DeviceBatch], DeviceBatch] = lambda batch: batch
    #: Returns further eval outputs that take a search, such as translations.
    decode: Callable[[nn.Module, DeviceBatch], dict[str, torch.Tensor]] | None = None
    #: Makes a copy of a running statistic the same on all ranks, for an eval.
    sync_buffer: Callable[[torch.Tensor], object] = lambda buffer: dist.broadcast(buffer, 0)
    #: Whether a step may leave a parameter without a gradient, which DDP must be told.
    has_unused_parameters: bool = False
    #: Whether it calls the LSTM kernel without an `nn.LSTM`.
    has_lstm: bool = False
    layer_types: frozenset[type] = frozenset(_STOCK_LAYERS)

    # The other fields are for a module that casts and compiles itself, in place of `numerics`.
    #: As `forward`, in the given precision. Only such a module has it.
    forward_in: Callable[[nn.Module, DeviceBatch, Policy], Outputs] | None = None
    #: A dense layer's product, as the module computes it.
    linear: Callable[[torch.Tensor, torch.Tensor, Policy], torch.Tensor] = _linear
    #: Whether it compiles its blocks and its loss, each apart from the others.
    compiles_in_parts: bool = False
    #: Wraps the module for training, in place of the adapter's DDP.
    wrap: Callable[[nn.Module], nn.Module] | None = None
