"""AlgoPerf's decoder, with its parameter names and order.

Shapes: B batch, T time, D width, H heads, K head size, V vocabulary. The residual stream is fp32.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from timetrial.workloads.families.lm.config import NORM_EPSILON, LmConfig
from timetrial.workloads.families.lm.pytorch import attention, matmul, padding
from timetrial.workloads.precision import Policy
from timetrial.workloads.pytorch import internals, modules, numerics


class Dense(nn.Linear):
    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, bias=False)

    def forward(self, x: torch.Tensor, policy: Policy) -> torch.Tensor:  # type: ignore[override]
        return matmul.dense(x, self.weight, policy)


class RmsNorm(nn.RMSNorm):
    def __init__(self, width: int) -> None:
        super().__init__(width, NORM_EPSILON)


class Head(Dense):
    """The tied output layer. Its matmul is padded to `multiple`, and its logits are not."""

    def __init__(self, embedding: nn.Embedding, multiple: int) -> None:
        super().__init__(embedding.embedding_dim, embedding.num_embeddings)
        self.weight = embedding.weight
        self.padding = -self.out_features % multiple
        self.compiled = False

    def forward(self, x: torch.Tensor, policy: Policy) -> torch.Tensor:  # type: ignore[override]
        if policy.recipe and policy.recipe.covers_output:
            return super().forward(x, policy)
        # Only the product is compiled: a graph that ended in the slice would copy its gradient.
        compiles = self.compiled and not modules.is_traced()
        product = numerics.compiled(_product) if compiles else _product
        logits = product(x, self.weight, self.padding, policy)
        return padding.trim(logits, self.out_features) if self.padding else logits


def _product(x: torch.Tensor, weight: torch.Tensor, rows: int, policy: Policy) -> torch.Tensor:
    """With that many rows of zeros added to the weight."""
    if rows:
        weight = F.pad(weight.to(matmul.operand_dtype(policy)), (0, 0, 0, rows))
    return matmul.dense(x, weight, policy, may_cover=False)


def _unsaved(
    layer: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor, policy: Policy
) -> torch.Tensor:
    """A norm or a gate before a matmul. Its gradient reads `x` anyway, so when it is compiled for
    a GPU, the backward pass computes the matmul's operand again from that instead of keeping it."""
    if x.is_cpu or not torch.compiler.is_compiling():
        return layer(x)
    dtype = matmul.operand_dtype(policy)
    return checkpoint(lambda x: layer(x).to(dtype), x, use_reentrant=False)


class Attention(nn.Module):
    def __init__(self, config: LmConfig, fused: bool) -> None:
        super().__init__()
        self.heads = config.heads
        self.fused = fused
        self.attn_scale = nn.Parameter(torch.ones(()))
        self.w_qkv = Dense(config.width, 3 * config.width)
        self.w_out = Dense(config.width, config.width)

    def project(
        self, x_BTD: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, policy: Policy
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The query (scaled), key and value, each of shape (B, T, H, K)."""
        # Not the method, which breaks the graph under a mode such as `torch.set_default_device`.
        q, k, v = torch.unflatten(self.w_qkv(x_BTD, policy), -1, (3, self.heads, -1)).unbind(-3)
        q = attention.rotate_and_normalise(q, cos, sin, self.attn_scale)
        return q, attention.rotate_and_normalise(k, cos, sin, 1.0), v

    def forward(
        self, x_BTD: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, policy: Policy
    ) -> torch.Tensor:
        mixed_BTHK = attention.attend(*self.project(x_BTD, cos, sin, policy), policy, self.fused)
        return self.w_out(mixed_BTHK.flatten(-2), policy)


class Mlp(nn.Module):
    def __init__(self, config: LmConfig) -> None:
        super().__init__()
        self.fc1 = Dense(config.width, 2 * config.mlp_width)
        self.fc2 = Dense(config.mlp_width, config.width)

    def forward(self, x_BTD: torch.Tensor, policy: Policy) -> torch.Tensor:
        return self.fc2(_unsaved(F.glu, self.fc1(x_BTD, policy), policy), policy)


class Block(nn.Module):
    def __init__(self, config: LmConfig, fused_attention: bool) -> None:
        super().__init__()
        self.attn = Attention(config, fused_attention)
        self.attn_norm = RmsNorm(config.width)
        self.mlp = Mlp(config)
        self.mlp_norm = RmsNorm(config.width)

    def forward(
        self, x_BTD: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, policy: Policy
    ) -> torch.Tensor:
        x_BTD = x_BTD + self.attn(_unsaved(self.attn_norm, x_BTD, policy), cos, sin, policy)
        return x_BTD + self.mlp(_unsaved(self.mlp_norm, x_BTD, policy), policy)


class Transformer(nn.Module):
    is_workload_model = True  # On the class, since a checkpoint may hold a copy without it.
    cos: torch.Tensor
    sin: torch.Tensor

    def __init__(
        self,
        config: LmConfig,
        policy: Policy,
        fused_attention: bool = True,
        remat: bool = False,
        head_multiple: int = 1,
    ) -> None:
        super().__init__()
        self.policy = policy
        self.remat = remat
        table_VD = torch.empty(config.vocab_size, config.width).uniform_(-0.1, 0.1)
        self.embed_tokens = nn.Embedding.from_pretrained(table_VD, freeze=False)
        self.layers = nn.ModuleList(Block(config, fused_attention) for _ in range(config.layers))
        self.out_norm = RmsNorm(config.width)
        self.lm_head = Head(self.embed_tokens, head_multiple)
        for name, table in zip(("cos", "sin"), config.rope_tables(), strict=True):
            self.register_buffer(name, torch.from_numpy(table)[:, None], persistent=False)

    def forward(self, tokens_BT: torch.Tensor, policy: Policy | None = None) -> torch.Tensor:
        policy = policy or self.policy
        cos, sin = self.cos[: tokens_BT.shape[-1]], self.sin[: tokens_BT.shape[-1]]
        x_BTD = self.embed_tokens(tokens_BT)
        for block in self.layers:
            if internals.functorch_is_active():
                # torch.func can neither enter a compiled graph nor recompute.
                x_BTD = internals.call_uncompiled(block, x_BTD, cos, sin, policy)
            elif self.remat and torch.is_grad_enabled():
                x_BTD = checkpoint(block, x_BTD, cos, sin, policy, use_reentrant=False)
            else:
                x_BTD = block(x_BTD, cos, sin, policy)
        return self.lm_head(self.out_norm(x_BTD), policy)

    def compile_parts(self) -> None:
        """Compiles in place. The blocks share one graph, so depth adds no compile time."""
        for block in self.layers:
            block.compile(dynamic=False)
        self.lm_head.compiled = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of a module forgets that it was compiled, and training may go on from a copy."""
        super().__setstate__(state)
        if self.lm_head.compiled:
            self.compile_parts()
