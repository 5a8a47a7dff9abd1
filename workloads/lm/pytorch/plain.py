"""Plain: the model in stock PyTorch, run as AlgoPerf runs it. It shares no layer with ours.

The whole model is one compiled graph and the loss another, and the head is not padded. AlgoPerf has
no bf16 mode, so that is the usual recipe: autocast, with the logits upcast for the loss.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from timetrial.workloads.lm import weights
from timetrial.workloads.lm.pytorch import member
from timetrial.workloads.lm.shape import ModelShape
from timetrial.workloads.precision import Policy
from timetrial.workloads.pytorch.adapter import Workload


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


class Model(member.Model):
    compiles_in_parts = False

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        workload.compiled = workload.execution.torch_compile is not False
        self._losses = torch.compile(_token_losses) if workload.compiled else _token_losses

    def build(self, words: Any) -> Any:
        module = super().build(words)
        return module if torch.distributed.is_initialized() else self._compile(module)

    def place(self, tensors: Iterable[tuple[str, np.ndarray]]) -> Any:
        with self.workload.device:
            module = Transformer(self.shape)
        module.load_state_dict({name: torch.from_numpy(values) for name, values in tensors})
        return module

    def distribute(self, module: nn.Module) -> Any:
        devices = [self.workload.device] if self.workload.platform == "gpu" else None
        return self._compile(DistributedDataParallel(module, device_ids=devices))

    def _compile(self, module: nn.Module) -> Any:
        return torch.compile(module) if self.workload.compiled else module

    def autocast(self, policy: Policy) -> torch.autocast:
        return torch.autocast(self.workload.device.type, torch.bfloat16, policy.mode == "bf16")

    def mean_loss(self, params: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        logits_BTV = self.evaluate(params, batch, self.workload.precision)
        return self._losses(logits_BTV, batch["targets"]).mean()

    def bare(self, params: nn.Module) -> nn.Module:
        return params

    def evaluate(self, module: Any, batch: Any, policy: Policy) -> torch.Tensor:
        with self.autocast(policy):
            return module(batch["inputs"])

    def losses(self, outputs: Any, targets: Any, label_smoothing: float) -> tuple[Any, None]:
        return self._losses(outputs, targets), None
