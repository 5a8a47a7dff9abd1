"""The peer: transformers' ResNet, which has the same layers."""

import transformers

from timetrial.workloads.families.resnet import pytorch
from timetrial.workloads.families.resnet.config import EXPANSION, ResNetConfig
from timetrial.workloads.families.vision import pytorch as vision
from timetrial.workloads.pytorch.adapter import PyTorchWorkload
from timetrial.workloads.pytorch.model import PyTorchModel


def pytorch_model(config: ResNetConfig, workload: PyTorchWorkload) -> PyTorchModel:
    settings = transformers.ResNetConfig(
        embedding_size=config.width,
        hidden_sizes=[EXPANSION * config.width * 2**n for n in range(len(config.blocks))],
        depths=list(config.blocks),
        num_labels=config.classes,
    )
    ours = pytorch.pytorch_model(config, workload)
    return vision.peer(ours, lambda: transformers.ResNetForImageClassification(settings), workload)
