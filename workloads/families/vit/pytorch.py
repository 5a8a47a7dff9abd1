"""The vision transformer in PyTorch.

Shapes: B batch, T patches, D width.
"""

import torch
import torch.nn.functional as F
from torch import nn

from timetrial.workloads.execution import Execution
from timetrial.workloads.families.vision import pytorch as vision
from timetrial.workloads.families.vit.config import ViTConfig
from timetrial.workloads.pytorch import layers, losses
from timetrial.workloads.pytorch.adapter import PyTorchWorkload
from timetrial.workloads.pytorch.model import PyTorchModel


class Attention(nn.Module):
    def __init__(self, config: ViTConfig, execution: Execution) -> None:
        super().__init__()
        self.heads, self.execution = config.heads, execution
        self.dropout = nn.Dropout(config.dropout_rate)
        self.query, self.key, self.value, self.out = (
            nn.Linear(config.width, config.width) for _ in range(4)
        )

    def forward(self, x_BTD: torch.Tensor) -> torch.Tensor:
        q, k, v = (
            layers.to_heads(f(x_BTD), self.heads) for f in (self.query, self.key, self.value)
        )
        return self.out(layers.attend(q, k, v, self.execution, dropout=self.dropout))


class Mlp(nn.Module):
    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.linear1 = nn.Linear(config.width, config.mlp_width)
        self.dropout = nn.Dropout(config.dropout_rate)
        self.linear2 = nn.Linear(config.mlp_width, config.width)

    def forward(self, x_BTD: torch.Tensor) -> torch.Tensor:
        return self.linear2(self.dropout(F.gelu(self.linear1(x_BTD), approximate="tanh")))


class Block(nn.Module):
    def __init__(self, config: ViTConfig, execution: Execution) -> None:
        super().__init__()
        self.layer_norm0 = layers.layer_norm(config.width)
        self.self_attention1 = Attention(config, execution)
        self.layer_norm2 = layers.layer_norm(config.width)
        self.mlp3 = Mlp(config)
        self.dropout = nn.Dropout(config.dropout_rate)

    def forward(self, x_BTD: torch.Tensor) -> torch.Tensor:
        x_BTD = x_BTD + self.dropout(self.self_attention1(self.layer_norm0(x_BTD)))
        return x_BTD + self.dropout(self.mlp3(self.layer_norm2(x_BTD)))


class Encoder(nn.Module):
    def __init__(self, config: ViTConfig, execution: Execution) -> None:
        super().__init__()
        self.remat = execution.remat
        self.net = nn.ModuleList(Block(config, execution) for _ in range(config.layers))
        self.encoder_norm = layers.layer_norm(config.width)

    def forward(self, x_BTD: torch.Tensor) -> torch.Tensor:
        for block in self.net:
            x_BTD = layers.run_block(block, self.remat, x_BTD)
        return self.encoder_norm(x_BTD)


class ViT(nn.Module):
    positions: torch.Tensor

    def __init__(self, config: ViTConfig, execution: Execution) -> None:
        super().__init__()
        self.execution = execution
        self.pre_logits = nn.Linear(config.width, config.width)
        self.conv_patch_extract = nn.Conv2d(3, config.width, config.patch, stride=config.patch)
        layers.add_table(self, "positions", config.positions())
        self.dropout = nn.Dropout(config.dropout_rate)
        self.encoder = Encoder(config, execution)
        self.head = nn.Linear(config.width, config.classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        patches = self.conv_patch_extract(layers.laid_out_for_convolutions(images, self.execution))
        x_BTD = self.encoder(self.dropout(patches.flatten(2).mT + self.positions))
        return self.head(self.pre_logits(x_BTD.mean(1)).tanh())


def pytorch_model(config: ViTConfig, workload: PyTorchWorkload) -> PyTorchModel:
    return PyTorchModel(
        parameters=config.param_spec(),
        network=lambda: ViT(config, workload.execution),
        loss=losses.ready_made("cross_entropy"),
        preprocess=vision.preprocess(config.classes, workload.device),
        has_dropout=True,
    )
