"""Plain: the model in stock PyTorch, run as AlgoPerf runs it. It shares no layer with ours.

The whole model is one compiled graph and the loss another, and the head is not padded. AlgoPerf has
no bf16 mode, so that is the usual recipe: autocast, with the logits upcast for the loss.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch._dynamo
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from timetrial.workloads import spec
from timetrial.workloads.execution import Execution
from timetrial.workloads.lm import weights
from timetrial.workloads.lm.definition import Definition, ModelShape
from timetrial.workloads.lm.pytorch import workload as ours


class Attention(nn.Module):
    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.heads = shape.heads
        self.attn_scale = nn.Parameter(torch.empty(()))
        self.w_qkv = nn.Linear(shape.width, 3 * shape.width, bias=False)
        self.w_out = nn.Linear(shape.width, shape.width, bias=False)

    def forward(self, x_BTD: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        q, k, v = (x.unflatten(-1, (self.heads, -1)) for x in self.w_qkv(x_BTD).chunk(3, -1))
        q, k = (_normalise(_rotate(x, cos, sin)) for x in (q, k))
        q, k, v = (x.transpose(1, 2) for x in (q * self.attn_scale, k, v))
        mixed_BHTK = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1.0)
        return self.w_out(mixed_BHTK.transpose(1, 2).flatten(-2))


def _rotate(x_BTHK: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    a, b = x_BTHK.float().unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack((a * cos - b * sin, b * cos + a * sin), dim=-1).flatten(-2)


def _normalise(x: torch.Tensor) -> torch.Tensor:
    return x / (x.norm(dim=-1, keepdim=True) + weights.NORM_EPSILON)


class Mlp(nn.Module):
    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.fc1 = nn.Linear(shape.width, 2 * shape.mlp_width, bias=False)
        self.fc2 = nn.Linear(shape.mlp_width, shape.width, bias=False)

    def forward(self, x_BTD: torch.Tensor) -> torch.Tensor:
        return self.fc2(F.glu(self.fc1(x_BTD)))


class Block(nn.Module):
    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.attn = Attention(shape)
        self.attn_norm = nn.RMSNorm(shape.width, weights.NORM_EPSILON)
        self.mlp = Mlp(shape)
        self.mlp_norm = nn.RMSNorm(shape.width, weights.NORM_EPSILON)

    def forward(self, x_BTD: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        x_BTD = x_BTD + self.attn(self.attn_norm(x_BTD), cos, sin)
        return x_BTD + self.mlp(self.mlp_norm(x_BTD))


class Transformer(nn.Module):
    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(shape.vocab_size, shape.width)
        self.layers = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.out_norm = nn.RMSNorm(shape.width, weights.NORM_EPSILON)
        for name, table in zip(("cos", "sin"), weights.rope_tables(shape), strict=True):
            self.register_buffer(name, torch.tensor(table[:, None]), persistent=False)

    def forward(self, tokens_BT: torch.Tensor) -> torch.Tensor:
        x_BTD = self.embed_tokens(tokens_BT)
        for block in self.layers:
            x_BTD = block(x_BTD, self.cos, self.sin)
        return F.linear(self.out_norm(x_BTD), self.embed_tokens.weight)


def _token_losses(logits_BTV: torch.Tensor, targets_BT: torch.Tensor) -> torch.Tensor:
    logits_NV = logits_BTV.float().flatten(0, 1)
    return F.cross_entropy(logits_NV, targets_BT.flatten(), reduction="none").view_as(targets_BT)


class Workload(ours.Workload):
    """Ours for the data, the device and the precision setting, around another model."""

    def __init__(self, definition: Definition, execution: Execution) -> None:
        compiles = execution.torch_compile is not False
        super().__init__(definition, dataclasses.replace(execution, torch_compile=compiles))
        self._losses = torch.compile(_token_losses) if compiles else _token_losses

    def init_model_fn(
        self,
        rng: spec.RandomState,
        dropout_rate: float | None = None,
        aux_dropout_rate: float | None = None,
    ) -> spec.ModelInitState:
        model: Any = self.place(weights.initial_weights(self.definition.model, rng))
        if torch.distributed.is_initialized():
            # Splits the one graph at DDP's buckets, or no exchange would overlap with it.
            torch._dynamo.config.optimize_ddp = True
            devices = [self.device] if self.platform == "gpu" else None
            model = DistributedDataParallel(model, device_ids=devices)
        return torch.compile(model) if self.compiled else model, None

    def place(self, tensors: Iterable[tuple[str, np.ndarray]]) -> Any:
        with self.device:
            model = Transformer(self.definition.model)
        model.load_state_dict({name: torch.from_numpy(values) for name, values in tensors})
        return model

    def autocast(self, mode: str) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=mode == "bf16")

    def mean_loss(self, params: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        with self.autocast(self.precision.mode):
            logits_BTV = params(batch["inputs"])
        return self._losses(logits_BTV, batch["targets"]).mean()

    @torch.no_grad()
    def window_losses(self, params: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        with self.autocast(self.eval_precision.mode):
            logits_BTV = params(batch["inputs"])
        return self._losses(logits_BTV, batch["targets"]).sum(-1)
