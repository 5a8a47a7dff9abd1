"""The peer: transformers' ViT, with the same blocks. It pools by a class token, not a mean."""

import transformers

from timetrial.workloads.families.vision import pytorch as vision
from timetrial.workloads.families.vit import pytorch
from timetrial.workloads.families.vit.config import ViTConfig
from timetrial.workloads.pytorch.adapter import PyTorchWorkload
from timetrial.workloads.pytorch.model import PyTorchModel


def pytorch_model(config: ViTConfig, workload: PyTorchWorkload) -> PyTorchModel:
    settings = transformers.ViTConfig(
        image_size=config.image_size,
        patch_size=config.patch,
        hidden_size=config.width,
        num_attention_heads=config.heads,
        num_hidden_layers=config.layers,
        intermediate_size=config.mlp_width,
        hidden_act="gelu_pytorch_tanh",
        hidden_dropout_prob=config.dropout_rate,
        attention_probs_dropout_prob=config.dropout_rate,
        num_labels=config.classes,
    )
    ours = pytorch.pytorch_model(config, workload)
    return vision.peer(ours, lambda: transformers.ViTForImageClassification(settings), workload)
