"""The peer: transformers' ResNet, which has the same layers."""

import transformers
from torch import nn

from timetrial.workloads.resnet.shape import EXPANSION
from timetrial.workloads.vision import pytorch_peer


class Model(pytorch_peer.Model):
    def network(self) -> nn.Module:
        shape = self.shape
        config = transformers.ResNetConfig(
            embedding_size=shape.width,
            hidden_sizes=[EXPANSION * shape.width * 2**n for n in range(len(shape.blocks))],
            depths=list(shape.blocks),
            num_labels=shape.classes,
        )
        return transformers.ResNetForImageClassification(config)
