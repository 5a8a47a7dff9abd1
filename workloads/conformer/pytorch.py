"""The Conformer in PyTorch.

Shapes: B batch, T frames, D width. `real_BT1` is True where a frame isn't padding.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from timetrial.workloads.conformer.shape import EXPANSION, WINDOW, Shape
from timetrial.workloads.execution import Execution
from timetrial.workloads.layout import sinusoids
from timetrial.workloads.pytorch import layers
from timetrial.workloads.speech import pytorch as speech
from timetrial.workloads.speech.shape import subsampled


class FeedForward(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.ln = speech.LayerNorm(shape.width)
        self.linear1 = nn.Linear(shape.width, EXPANSION * shape.width)
        self.linear2 = nn.Linear(EXPANSION * shape.width, shape.width)

    def forward(self, x_BTD: torch.Tensor, real_BT1: torch.Tensor) -> torch.Tensor:
        return self.linear2(F.silu(self.linear1(self.ln(x_BTD)))) * real_BT1


class Attention(nn.Module):
    def __init__(self, shape: Shape, execution: Execution) -> None:
        super().__init__()
        self.heads, self.execution, width = shape.heads, execution, shape.width
        self.ln = speech.LayerNorm(width)
        self.self_attention: Any = nn.ModuleDict(
            {
                "in_proj": nn.Linear(width, 3 * width),
                "out_proj": nn.Linear(width, width),
                "qs": nn.ParameterDict({"scale": torch.zeros(width // shape.heads)}),
            }
        )

    def forward(self, x_BTD: torch.Tensor, real_BT1: torch.Tensor) -> torch.Tensor:
        own = self.self_attention
        q, k, v = (layers.to_heads(x, self.heads) for x in own.in_proj(self.ln(x_BTD)).chunk(3, -1))
        q = q * (F.softplus(own.qs.scale) / math.log(2))
        return own.out_proj(layers.attend(q, k, v, self.execution, real_BT1.mT[:, None]))


class Convolution(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width = shape.width
        self.ln = speech.LayerNorm(width)
        self.lin1, self.lin2 = nn.Linear(width, width), nn.Linear(width, width)
        self.conv1 = nn.Conv1d(width, width, WINDOW, padding=WINDOW // 2, groups=width, bias=False)
        self.bn = speech.BatchNorm(shape, "scale", spans_ranks=False)
        self.lin3 = nn.Linear(width, width)

    def forward(self, x_BTD: torch.Tensor, real_BT1: torch.Tensor) -> torch.Tensor:
        x_BTD = self.ln(x_BTD)
        gated_BTD = self.lin1(x_BTD) * self.lin2(x_BTD).sigmoid() * real_BT1
        return self.lin3(F.silu(self.bn(self.conv1(gated_BTD.mT).mT, real_BT1)))


class Block(nn.Module):
    def __init__(self, shape: Shape, execution: Execution) -> None:
        super().__init__()
        self.ff1, self.mhsa = FeedForward(shape), Attention(shape, execution)
        self.conv, self.ff2 = Convolution(shape), FeedForward(shape)
        self.ln, self.dropout = speech.LayerNorm(shape.width), nn.Dropout(shape.dropout_rate)

    def forward(self, x_BTD: torch.Tensor, real_BT1: torch.Tensor) -> torch.Tensor:
        for branch, share in ((self.ff1, 0.5), (self.mhsa, 1), (self.conv, 1), (self.ff2, 0.5)):
            x_BTD = x_BTD.add(self.dropout(branch(x_BTD, real_BT1)), alpha=share)
        return self.ln(x_BTD)


class Conformer(nn.Module):
    positions: torch.Tensor

    def __init__(self, shape: Shape, execution: Execution) -> None:
        super().__init__()
        self.front_end, self.subsample = (
            speech.FrontEnd(shape),
            speech.Subsample(shape, execution, "linear"),
        )
        layers.add_table(self, "positions", sinusoids(subsampled(shape.frames), shape.width))
        self.dropout = nn.Dropout(shape.dropout_rate)
        self.conformers = nn.ModuleList(Block(shape, execution) for _ in range(shape.layers))
        self.ln, self.lin = speech.LayerNorm(shape.width), nn.Linear(shape.width, shape.vocab_size)

    def forward(self, inputs: torch.Tensor, paddings: torch.Tensor) -> tuple[torch.Tensor, ...]:
        x_BTD, real_BT1 = self.subsample(*self.front_end(inputs, paddings))
        x_BTD = self.dropout(x_BTD + self.positions[: x_BTD.shape[1]])
        for block in self.conformers:
            x_BTD = block(x_BTD, real_BT1)
        return self.lin(self.ln(x_BTD)), (~real_BT1[..., 0]).float()


class Model(speech.Model):
    def network(self) -> nn.Module:
        return Conformer(self.shape, self.workload.execution)

    def agree_on(self, buffer: torch.Tensor) -> None:
        dist.all_reduce(buffer)
        buffer /= self.workload.device_count
