"""What both speech models have in PyTorch: the first layers, the norms and the loss.

Shapes: B batch, T frames, F frequencies, D width. `real_BT1` is True where a frame isn't padding.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from timetrial.workloads import pytorch_devices
from timetrial.workloads.execution import Execution
from timetrial.workloads.families.speech import features, metrics
from timetrial.workloads.families.speech.config import (
    BATCH_NORM_EPSILON,
    SpeechConfig,
    same_padding,
)
from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.param_spec import ParamSpec
from timetrial.workloads.pytorch import layers, losses
from timetrial.workloads.pytorch.model import PyTorchModel

_Padded = tuple[torch.Tensor, torch.Tensor]


class LayerNorm(nn.Module):
    """Its gain is stored as an offset from 1, as the batch norm's is."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale, self.bias = (nn.Parameter(torch.zeros(width)) for _ in range(2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.layer_norm(x.float(), self.scale.shape, 1 + self.scale, self.bias, 1e-6)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(total := x.clone())
        return total.clone()  # Or PyTorch 2.11 would compile a zero gradient.

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(total := gradient.clone(memory_format=torch.contiguous_format))
        return total


class BatchNorm(nn.Module):
    """Over the real frames: of this rank, or of all."""

    running_mean: torch.Tensor
    running_var: torch.Tensor

    def __init__(self, config: SpeechConfig, gain_name: str, spans_ranks: bool) -> None:
        super().__init__()
        self.gain_name, self.decay = gain_name, config.batch_norm_decay
        self.spans_ranks = spans_ranks and pytorch_devices.world_size() > 1
        self.register_parameter(gain_name, nn.Parameter(torch.zeros(config.width)))
        self.bias = nn.Parameter(torch.zeros(config.width))
        self.register_buffer("running_mean", torch.zeros(config.width))
        self.register_buffer("running_var", torch.ones(config.width))

    def forward(self, x_BTD: torch.Tensor, real_BT1: torch.Tensor) -> torch.Tensor:
        x_BTD, mean, variance = x_BTD.float(), self.running_mean, self.running_var
        if self.training:
            count = self._sum(real_BT1.float())
            mean = self._sum(x_BTD * real_BT1) / count
            variance = self._sum((x_BTD - mean).square() * real_BT1) / count
            self.running_mean.lerp_(mean.detach(), 1 - self.decay)
            self.running_var.lerp_(variance.detach(), 1 - self.decay)
        gain = (1 + getattr(self, self.gain_name)) * (variance + BATCH_NORM_EPSILON).rsqrt()
        return ((x_BTD - mean) * gain + self.bias) * real_BT1

    def _sum(self, x_BTD: torch.Tensor) -> torch.Tensor:
        total = x_BTD.sum((0, 1))
        return _SumOverRanks.apply(total) if self.spans_ranks else total


@torch.compiler.disable  # Inductor generates no code for complex numbers.
def _log_mel(audio: torch.Tensor) -> torch.Tensor:
    frames = audio[:, :-1].unfold(1, features.WINDOW, features.HOP)
    return features.log_mel(frames, _tables(audio.device), torch)


@functools.cache
def _tables(device: torch.device) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(table, device=device) for name, table in features.tables().items()}


class FrontEnd(nn.Module):
    """Log-mel frames in fp32, which SpecAugment masks in training."""

    def __init__(self, config: SpeechConfig) -> None:
        super().__init__()
        self.takes_audio = not config.features
        self.masks = config.time_mask_count, config.freq_mask_count

    def forward(self, x: torch.Tensor, paddings: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        real_BT = paddings == 0
        if self.takes_audio:
            x = _log_mel(x * real_BT)
            real_BT = real_BT[:, :: features.HOP][:, : x.shape[1]]
        if self.training and (masks := self.masks[0] + self.masks[1]):
            draws = torch.rand(2, len(x), masks, device=x.device)
            axes = (torch.arange(size, device=x.device) for size in x.shape[1:])
            x = x.masked_fill(features.masked(draws, self.masks[0], real_BT.sum(1), *axes), 0)
        return x, real_BT[..., None]


class StridedConvolution(nn.Module):
    def __init__(self, inputs: int, outputs: int, execution: Execution) -> None:
        super().__init__()
        self.execution = execution
        self.kernel = nn.Parameter(0.1 * torch.randn(outputs, inputs, 3, 3))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x_BDTF: torch.Tensor, real_BT1: torch.Tensor) -> torch.Tensor:
        """`real_BT1` is of the result."""
        x_BDTF = F.pad(x_BDTF, (*same_padding(x_BDTF.shape[3]), *same_padding(x_BDTF.shape[2])))
        x_BDTF = layers.laid_out_for_convolutions(x_BDTF, self.execution)
        return F.conv2d(x_BDTF, self.kernel, self.bias, stride=2).relu_() * real_BT1[:, None]


class Subsample(nn.Module):
    def __init__(self, config: SpeechConfig, execution: Execution, linear_name: str) -> None:
        super().__init__()
        self.linear_name = linear_name
        self.conv1 = StridedConvolution(1, config.width, execution)
        self.conv2 = StridedConvolution(config.width, config.width, execution)
        self.add_module(linear_name, nn.Linear(config.flattened, config.width))

    def forward(self, x_BTF: torch.Tensor, real_BT1: torch.Tensor) -> _Padded:
        x_BDTF = self.conv2(self.conv1(x_BTF[:, None], real_BT1[:, ::2]), real_BT1[:, ::4])
        flattened = x_BDTF.permute(0, 2, 3, 1).flatten(2)
        return getattr(self, self.linear_name)(flattened).float(), real_BT1[:, ::4]


def _preprocess(batch: DeviceBatch) -> DeviceBatch:
    def with_paddings(values: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, ...]:
        places = torch.arange(values.shape[1], device=values.device)
        return values, (places >= lengths[:, None]).float()

    return {**batch, **{key: with_paddings(*batch[key]) for key in ("inputs", "targets")}}


def model(
    parameters: ParamSpec, network: Callable[[], nn.Module], execution: Execution
) -> PyTorchModel:
    def ctc(outputs: _Padded, targets: _Padded) -> torch.Tensor:
        logits_BTV, paddings_BT = outputs
        logs_TBV, ids = logits_BTV.float().log_softmax(-1).transpose(0, 1), targets[0].long()
        if execution.deterministic and logs_TBV.is_cuda:  # CUDA's gradient is not.
            logs_TBV, ids = logs_TBV.cpu(), ids.cpu()
        lengths = (paddings_BT == 0).sum(1), metrics.count_tokens(targets)
        return F.ctc_loss(logs_TBV, ids, *lengths, reduction="none").to(paddings_BT.device)

    return PyTorchModel(
        parameters=parameters,
        network=network,
        forward=lambda module, batch: module(*batch["inputs"]),
        preprocess=_preprocess,
        loss=metrics.loss(ctc, losses.ready_made("cross_entropy").activation),
        eval_outputs=metrics.eval_outputs,
        has_dropout=True,
    )
