"""The peer: transformers' ViT, with the same blocks. It pools by a class token, not a mean."""

import transformers
from torch import nn

from timetrial.workloads.vision import pytorch_peer


class Model(pytorch_peer.Model):
    def network(self) -> nn.Module:
        shape = self.shape
        config = transformers.ViTConfig(
            image_size=shape.image_size,
            patch_size=shape.patch,
            hidden_size=shape.width,
            num_attention_heads=shape.heads,
            num_hidden_layers=shape.layers,
            intermediate_size=shape.mlp_width,
            hidden_act="gelu_pytorch_tanh",
            hidden_dropout_prob=shape.dropout_rate,
            attention_probs_dropout_prob=shape.dropout_rate,
            num_labels=shape.classes,
        )
        return transformers.ViTForImageClassification(config)
