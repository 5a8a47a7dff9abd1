"""The ResNet in PyTorch."""

import collections

import torch
import torch.nn.functional as F
from torch import nn

from timetrial.workloads.execution import Execution
from timetrial.workloads.families.resnet.config import (
    DECAY,
    EPSILON,
    EXPANSION,
    Block,
    ResNetConfig,
)
from timetrial.workloads.families.vision import pytorch as vision
from timetrial.workloads.pytorch import layers, losses
from timetrial.workloads.pytorch.adapter import PyTorchWorkload
from timetrial.workloads.pytorch.model import PyTorchModel


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


def _batch_norm(width: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(width, EPSILON, momentum=1 - DECAY)


class Bottleneck(nn.Module):
    def __init__(self, block: Block) -> None:
        super().__init__()
        width, outputs = block.width, EXPANSION * block.width
        self.conv1, self.bn1 = _convolution(block.inputs, width, 1), _batch_norm(width)
        self.conv2, self.bn2 = _convolution(width, width, 3, block.stride), _batch_norm(width)
        self.conv3, self.bn3 = _convolution(width, outputs, 1), _batch_norm(outputs)
        self.downsample: nn.Module | None = None
        if block.projects:
            projection = _convolution(block.inputs, outputs, 1, block.stride)
            parts = collections.OrderedDict(conv=projection, bn=_batch_norm(outputs))
            self.downsample = nn.Sequential(parts)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        y = self.bn2(self.conv2(y)).relu_()
        shortcut = x if self.downsample is None else self.downsample(x)
        return (self.bn3(self.conv3(y)) + shortcut).relu_()


class ResNet(nn.Module):
    def __init__(self, config: ResNetConfig, execution: Execution) -> None:
        super().__init__()
        self.execution = execution
        self.conv1, self.bn1 = _convolution(3, config.width, 7, 2), _batch_norm(config.width)
        self.stages = len(config.blocks)
        for stage in range(1, self.stages + 1):
            blocks = (Bottleneck(block) for block in config.each_block() if block.stage == stage)
            self.add_module(f"layer{stage}", nn.Sequential(*blocks))
        self.fc = nn.Linear(EXPANSION * config.last_width, config.classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = layers.laid_out_for_convolutions(images, self.execution)
        x = F.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, stride=2, padding=1)
        for stage in range(1, self.stages + 1):
            x = getattr(self, f"layer{stage}")(x)
        return self.fc(x.float().mean((2, 3)))


def pytorch_model(config: ResNetConfig, workload: PyTorchWorkload) -> PyTorchModel:
    return PyTorchModel(
        parameters=config.param_spec(),
        network=lambda: ResNet(config, workload.execution),
        loss=losses.ready_made("cross_entropy"),
        preprocess=vision.preprocess(config.classes, workload.device),
    )
