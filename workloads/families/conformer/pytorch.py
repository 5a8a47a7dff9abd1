"""The Conformer in PyTorch.

Shapes: B batch, T frames, D width. `real_BT1` is True where a frame isn't padding.
"""

import dataclasses
import math
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from timetrial.workloads.execution import Execution
from timetrial.workloads.families.conformer.config import EXPANSION, WINDOW, ConformerConfig
from timetrial.workloads.families.speech import pytorch as speech
from timetrial.workloads.families.speech.config import subsampled
from timetrial.workloads.param_spec import sinusoids
from timetrial.workloads.pytorch import layers
from timetrial.workloads.pytorch.adapter import PyTorchWorkload
from timetrial.workloads.pytorch.model import PyTorchModel


class FeedForward(nn.Module):
    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        self.ln = speech.LayerNorm(config.width)
        self.linear1 = nn.Linear(config.width, EXPANSION * config.width)
        self.linear2 = nn.Linear(EXPANSION * config.width, config.width)

    def forward(self, x_BTD: torch.Tensor, real_BT1: torch.Tensor) -> torch.Tensor:
        return self.linear2(F.silu(self.linear1(self.ln(x_BTD)))) * real_BT1


class Attention(nn.Module):
    def __init__(self, config: ConformerConfig, execution: Execution) -> None:
        super().__init__()
        self.heads, self.execution, width = config.heads, execution, config.width
        self.ln = speech.LayerNorm(width)
        self.self_attention: Any = nn.ModuleDict(
            {
                "in_proj": nn.Linear(width, 3 * width),
                "out_proj": nn.Linear(width, width),
                "qs": nn.ParameterDict({"scale": torch.zeros(width // config.heads)}),
            }
        )

    def forward(self, x_BTD: torch.Tensor, real_BT1: torch.Tensor) -> torch.Tensor:
        own = self.self_attention
        q, k, v = (layers.to_heads(x, self.heads) for x in own.in_proj(self.ln(x_BTD)).chunk(3, -1))
        q = q * (F.softplus(own.qs.scale) / math.log(2))
        return own.out_proj(layers.attend(q, k, v, self.execution, real_BT1.mT[:, None]))


class Convolution(nn.Module):
    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        width = config.width
        self.ln = speech.LayerNorm(width)
        self.lin1, self.lin2 = nn.Linear(width, width), nn.Linear(width, width)
        self.conv1 = nn.Conv1d(width, width, WINDOW, padding=WINDOW // 2, groups=width, bias=False)
        self.bn = speech.BatchNorm(config, "scale", spans_ranks=False)
        self.lin3 = nn.Linear(width, width)

    def forward(self, x_BTD: torch.Tensor, real_BT1: torch.Tensor) -> torch.Tensor:
        x_BTD = self.ln(x_BTD)
        gated_BTD = self.lin1(x_BTD) * self.lin2(x_BTD).sigmoid() * real_BT1
        return self.lin3(F.silu(self.bn(self.conv1(gated_BTD.mT).mT, real_BT1)))


class Block(nn.Module):
    def __init__(self, config: ConformerConfig, execution: Execution) -> None:
        super().__init__()
        self.ff1, self.mhsa = FeedForward(config), Attention(config, execution)
        self.conv, self.ff2 = Convolution(config), FeedForward(config)
        self.ln, self.dropout = speech.LayerNorm(config.width), nn.Dropout(config.dropout_rate)

    def forward(self, x_BTD: torch.Tensor, real_BT1: torch.Tensor) -> torch.Tensor:
        for branch, share in ((self.ff1, 0.5), (self.mhsa, 1), (self.conv, 1), (self.ff2, 0.5)):
            x_BTD = x_BTD.add(self.dropout(branch(x_BTD, real_BT1)), alpha=share)
        return self.ln(x_BTD)


class Conformer(nn.Module):
    positions: torch.Tensor

    def __init__(self, config: ConformerConfig, execution: Execution) -> None:
        super().__init__()
        self.front_end = speech.FrontEnd(config)
        self.subsample = speech.Subsample(config, execution, "linear")
        layers.add_table(self, "positions", sinusoids(subsampled(config.frames), config.width))
        self.dropout = nn.Dropout(config.dropout_rate)
        self.conformers = nn.ModuleList(Block(config, execution) for _ in range(config.layers))
        self.ln = speech.LayerNorm(config.width)
        self.lin = nn.Linear(config.width, config.vocab_size)

    def forward(self, inputs: torch.Tensor, paddings: torch.Tensor) -> tuple[torch.Tensor, ...]:
        x_BTD, real_BT1 = self.subsample(*self.front_end(inputs, paddings))
        x_BTD = self.dropout(x_BTD + self.positions[: x_BTD.shape[1]])
        for block in self.conformers:
            x_BTD = block(x_BTD, real_BT1)
        return self.lin(self.ln(x_BTD)), (~real_BT1[..., 0]).float()


def _average(buffer: torch.Tensor) -> None:
    dist.all_reduce(buffer)
    buffer /= dist.get_world_size()


def pytorch_model(config: ConformerConfig, workload: PyTorchWorkload) -> PyTorchModel:
    execution = workload.execution
    model = speech.model(config.param_spec(), lambda: Conformer(config, execution), execution)
    return dataclasses.replace(model, sync_buffer=_average)
