"""Plain: the model in stock PyTorch, run as AlgoPerf runs it. It shares no layer with ours.

The whole model is one compiled graph and the loss another, and the head is not padded. AlgoPerf has
no bf16 mode, so that is the usual recipe: autocast, with the logits upcast for the loss.
"""

import dataclasses
import functools
from typing import cast

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from timetrial.workloads.families.lm import pytorch
from timetrial.workloads.families.lm.config import NORM_EPSILON, LmConfig
from timetrial.workloads.families.lm.pytorch import loss
from timetrial.workloads.families.lm.workload import token_loss
from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.precision import Policy
from timetrial.workloads.pytorch.adapter import PyTorchWorkload
from timetrial.workloads.pytorch.model import PyTorchModel


class Attention(nn.Module):
    def __init__(self, config: LmConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.attn_scale = nn.Parameter(torch.ones(()))
        self.w_qkv = nn.Linear(config.width, 3 * config.width, bias=False)
        self.w_out = nn.Linear(config.width, config.width, bias=False)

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
    return x / (x.norm(dim=-1, keepdim=True) + NORM_EPSILON)


class Mlp(nn.Module):
    def __init__(self, config: LmConfig) -> None:
        super().__init__()
        self.fc1 = nn.Linear(config.width, 2 * config.mlp_width, bias=False)
        self.fc2 = nn.Linear(config.mlp_width, config.width, bias=False)

    def forward(self, x_BTD: torch.Tensor) -> torch.Tensor:
        return self.fc2(F.glu(self.fc1(x_BTD)))


class Block(nn.Module):
    def __init__(self, config: LmConfig) -> None:
        super().__init__()
        self.attn = Attention(config)
        self.attn_norm = nn.RMSNorm(config.width, NORM_EPSILON)
        self.mlp = Mlp(config)
        self.mlp_norm = nn.RMSNorm(config.width, NORM_EPSILON)

    def forward(self, x_BTD: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        x_BTD = x_BTD + self.attn(self.attn_norm(x_BTD), cos, sin)
        return x_BTD + self.mlp(self.mlp_norm(x_BTD))


class Transformer(nn.Module):
    def __init__(self, config: LmConfig) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.width)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.out_norm = nn.RMSNorm(config.width, NORM_EPSILON)
        for name, table in zip(("cos", "sin"), config.rope_tables(), strict=True):
            self.register_buffer(name, torch.tensor(table[:, None]), persistent=False)

    def forward(self, tokens_BT: torch.Tensor) -> torch.Tensor:
        x_BTD = self.embed_tokens(tokens_BT)
        for block in self.layers:
            x_BTD = block(x_BTD, self.cos, self.sin)
        return F.linear(self.out_norm(x_BTD), self.embed_tokens.weight)


def autocast(workload: PyTorchWorkload, policy: Policy) -> torch.autocast:
    return torch.autocast(workload.device.type, torch.bfloat16, policy.mode == "bf16")


def pytorch_model(config: LmConfig, workload: PyTorchWorkload) -> PyTorchModel:
    workload.compiled = workload.execution.torch_compile is not False

    def forward(module: nn.Module, batch: DeviceBatch, policy: Policy) -> torch.Tensor:
        with autocast(workload, policy):
            return module(batch["inputs"])

    def wrap(module: nn.Module) -> nn.Module:
        if torch.distributed.is_initialized():
            devices = [workload.device] if workload.platform == "gpu" else None
            module = DistributedDataParallel(module, device_ids=devices)
        return cast(nn.Module, torch.compile(module)) if workload.compiled else module

    ours = pytorch.pytorch_model(config, workload)
    return dataclasses.replace(
        ours,
        network=lambda: Transformer(config),
        forward=functools.partial(forward, policy=workload.precision),
        forward_in=forward,
        loss=token_loss(loss.stock_token_losses, ours.loss.activation),
        compiles_in_parts=False,
        wrap=wrap,
    )
