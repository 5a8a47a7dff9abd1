"""The peer: Hugging Face's Llama with our matmul shapes, compiled whole with its own loss.

It is built from a configuration, so nothing is downloaded. It has SwiGLU and no QK-norm, which
makes its losses differ from ours and leaves its FLOPs the same.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from timetrial.workloads.lm import weights
from timetrial.workloads.lm.pytorch import plain


class Model(plain.Model):
    def place(self, tensors: Iterable[tuple[str, np.ndarray]]) -> Any:
        """With Llama's own initial weights."""
        # Compiled, Llama's "sdpa" is given an explicit mask, which rules out flash attention. Under
        # a name that has no mask function, the same code passes `is_causal` instead.
        transformers.AttentionInterface.register("causal", sdpa_attention_forward)
        shape = self.shape
        settings: dict[str, Any] = {
            "vocab_size": shape.vocab_size,
            "hidden_size": shape.width,
            "intermediate_size": shape.mlp_width,
            "num_hidden_layers": shape.layers,
            "num_attention_heads": shape.heads,
            "num_key_value_heads": shape.heads,
            "max_position_embeddings": shape.context,
            "rms_norm_eps": weights.NORM_EPSILON,
            "tie_word_embeddings": True,
            "use_cache": False,
            "attn_implementation": "causal",
        }
        with self.workload.device:
            return transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings)).train()

    def mean_loss(self, params: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        targets = batch["targets"]
        with self.autocast(self.workload.precision):
            return params(input_ids=batch["inputs"], labels=targets, shift_labels=targets).loss
