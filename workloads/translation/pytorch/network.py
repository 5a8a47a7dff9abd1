"""The encoder-decoder transformer.

Shapes: B batch, T and S time, W beams, H heads, K head size, D width.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from timetrial.workloads.execution import Execution
from timetrial.workloads.layout import sinusoids
from timetrial.workloads.pytorch import layers
from timetrial.workloads.translation.model import visible
from timetrial.workloads.translation.pytorch import search
from timetrial.workloads.translation.shape import BEAMS, Shape

_Tensors = tuple[torch.Tensor, ...]


class Attention(nn.Module):
    def __init__(self, shape: Shape, execution: Execution, crosses: bool) -> None:
        super().__init__()
        self.heads, self.execution, width = shape.heads, execution, shape.width
        for name, parts in ({"q_proj": 1, "kv_proj": 2} if crosses else {"in_proj": 3}).items():
            self.add_module(name, nn.Linear(width, parts * width, bias=False))
        self.out_proj = nn.Linear(width, width, bias=False)
        self.dropout = nn.Dropout(shape.dropout_rate)

    def project(self, name: str, x_BTD: torch.Tensor) -> _Tensors:
        parts = getattr(self, name)(x_BTD).split(x_BTD.shape[-1], dim=-1)
        return tuple(layers.to_heads(part, self.heads) for part in parts)

    def forward(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, seen: Any) -> torch.Tensor:
        if seen is not None:  # A query that sees nothing takes the mean of all values.
            sees_any = seen.any(-1, keepdim=True)
            q, seen = q * sees_any, seen | ~sees_any
        return self.out_proj(layers.attend(q, k, v, self.execution, seen, self.dropout))


class Layer(nn.Module):
    def __init__(self, shape: Shape, execution: Execution, crosses: bool) -> None:
        super().__init__()
        self.self_attn = Attention(shape, execution, crosses=False)
        if crosses:
            self.multihead_attn = Attention(shape, execution, crosses=True)
        self.linear1 = nn.Linear(shape.width, shape.mlp_width)
        self.linear2 = nn.Linear(shape.mlp_width, shape.width)
        self.norm1, self.norm2 = layers.layer_norm(shape.width), layers.layer_norm(shape.width)
        if crosses:
            self.norm3 = layers.layer_norm(shape.width)
        self.dropout = nn.Dropout(shape.dropout_rate)

    def forward(
        self,
        x_BTD: torch.Tensor,
        seen: torch.Tensor | None,
        source: _Tensors = (),
        cache: Callable[..., _Tensors] | None = None,
    ) -> torch.Tensor:
        """`source` is the encoder's keys, its values, and which of them are seen.

        With a `cache`, which adds the earlier keys and values, T counts the beams of one step.
        """
        normed = self.norm1(x_BTD)
        q, k, v = self.self_attn.project(
            "in_proj", normed.flatten(0, 1)[:, None] if cache else normed
        )
        k, v = cache(k, v) if cache else (k, v)
        x_BTD = x_BTD + self.dropout(self.self_attn(q, k, v, seen)).view(x_BTD.shape)
        if source:
            (q,) = self.multihead_attn.project("q_proj", self.norm2(x_BTD))
            x_BTD = x_BTD + self.dropout(self.multihead_attn(q, *source))
        hidden = self.linear1((self.norm3 if source else self.norm2)(x_BTD)).relu()
        return x_BTD + self.dropout(self.linear2(self.dropout(hidden)))


class Stack(nn.Module):
    def __init__(self, shape: Shape, execution: Execution, crosses: bool) -> None:
        super().__init__()
        self.layers: Any = nn.ModuleList(
            Layer(shape, execution, crosses) for _ in range(shape.layers)
        )
        self.norm = layers.layer_norm(shape.width)


class _Cache:
    """One layer's keys and values so far, with a row for each beam."""

    def __init__(self, length: int) -> None:
        self._length, self._filled = length, 0

    def __call__(self, *new: torch.Tensor) -> _Tensors:
        if not self._filled:
            rows, heads, _, size = new[0].shape
            self._held = new[0].new_empty(2, rows, heads, self._length, size)
        self._held[..., self._filled, :] = torch.stack(new)[..., 0, :]
        self._filled += 1
        return self._held[..., : self._filled, :].unbind()

    def follow(self, rows: torch.Tensor) -> None:
        if self._filled:
            self._held[..., : self._filled, :] = self._held[:, rows, :, : self._filled]


class Transformer(nn.Module):
    positions: torch.Tensor

    def __init__(self, shape: Shape, execution: Execution) -> None:
        super().__init__()
        self.remat = execution.remat
        self.shared_embedding = nn.Embedding(shape.vocab_size, shape.width)
        self.encoder: Any = nn.ModuleDict({"encoder": Stack(shape, execution, crosses=False)})
        self.decoder: Any = nn.ModuleDict({"decoder": Stack(shape, execution, crosses=True)})
        self.dropout = nn.Dropout(shape.dropout_rate)
        layers.add_table(self, "positions", sinusoids(shape.length, shape.width))

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        targets, sources = (
            batch["targets"],
            self._sources(batch, visible(batch, "targets", "inputs")),
        )
        x_BTD = self._embed(F.pad(targets, (1, 0))[:, :-1], batch.get("targets_position"))
        seen = visible(batch, "targets", "targets").tril()
        for layer, source in zip(self.decoder.decoder.layers, sources, strict=True):
            x_BTD = layers.run_block(layer, self.remat, x_BTD, seen, source)
        return self._logits(x_BTD)

    def translate(self, inputs: torch.Tensor, length: int) -> torch.Tensor:
        sources = self._sources({"inputs": inputs}, (inputs > 0)[:, None, None])
        caches = [_Cache(length) for _ in sources]
        firsts = BEAMS * torch.arange(len(inputs), device=inputs.device)[:, None]

        def step(n: int, tokens_BW: torch.Tensor, parents_BW: torch.Tensor) -> torch.Tensor:
            x_BWD = self.shared_embedding(tokens_BW) + self.positions[n]
            for layer, source, cache in zip(
                self.decoder.decoder.layers, sources, caches, strict=True
            ):
                cache.follow((firsts + parents_BW).flatten())
                x_BWD = layer(x_BWD, None, source, cache)
            return self._logits(x_BWD)

        return search.search(step, len(inputs), length, inputs.device)[0]

    def _sources(self, batch: dict[str, torch.Tensor], seen: torch.Tensor) -> list[_Tensors]:
        """What each of the decoder's layers attends to."""
        x_BSD = self._embed(batch["inputs"], batch.get("inputs_position"))
        among_inputs = visible(batch, "inputs", "inputs")
        for layer in self.encoder.encoder.layers:
            x_BSD = layers.run_block(layer, self.remat, x_BSD, among_inputs)
        x_BSD, decoding = self.encoder.encoder.norm(x_BSD), self.decoder.decoder.layers
        return [(*layer.multihead_attn.project("kv_proj", x_BSD), seen) for layer in decoding]

    def _embed(self, tokens_BT: torch.Tensor, places_BT: torch.Tensor | None) -> torch.Tensor:
        places = slice(tokens_BT.shape[1]) if places_BT is None else places_BT
        return self.dropout(self.shared_embedding(tokens_BT) + self.positions[places])

    def _logits(self, x_BTD: torch.Tensor) -> torch.Tensor:
        scaled_BTD = self.decoder.decoder.norm(x_BTD) * x_BTD.shape[-1] ** -0.5
        return F.linear(scaled_BTD, self.shared_embedding.weight)
