"""The peer: Hugging Face's Llama with our matmul shapes, compiled whole with its own loss.

It is built from a configuration, so nothing is downloaded. It has SwiGLU and no QK-norm, which
makes its losses differ from ours and leaves its FLOPs the same.
"""

import dataclasses
from typing import Any

import torch
import transformers
from torch import nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from timetrial.workloads.families.lm import pytorch_plain
from timetrial.workloads.families.lm.config import NORM_EPSILON, LmConfig
from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.pytorch.adapter import PyTorchWorkload
from timetrial.workloads.pytorch.model import PyTorchModel


def pytorch_model(config: LmConfig, workload: PyTorchWorkload) -> PyTorchModel:
    # Compiled, Llama's "sdpa" is given an explicit mask, which rules out flash attention. Under
    # a name that has no mask function, the same code passes `is_causal` instead.
    transformers.AttentionInterface.register("causal", sdpa_attention_forward)
    settings: dict[str, Any] = {
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "intermediate_size": config.mlp_width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.heads,
        "max_position_embeddings": config.context,
        "rms_norm_eps": NORM_EPSILON,
        "tie_word_embeddings": True,
        "use_cache": False,
        "attn_implementation": "causal",
    }

    def mean_loss(module: nn.Module, batch: DeviceBatch) -> torch.Tensor:
        targets = batch["targets"]
        with pytorch_plain.autocast(workload, workload.precision):
            return module(input_ids=batch["inputs"], labels=targets, shift_labels=targets).loss

    plain = pytorch_plain.pytorch_model(config, workload)
    return dataclasses.replace(
        plain,
        network=lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings)).train(),
        has_own_weights=True,
        forward=mean_loss,
        loss=dataclasses.replace(plain.loss, compute=lambda loss, targets, smoothing: (loss, None)),
    )
