"""The encoder-decoder transformer, and its beam search.

Shapes: B batch, T and S time, W beams, H heads, K head size, D width, V vocabulary.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from timetrial.datasets.vocabularies import EOS
from timetrial.workloads.execution import Execution
from timetrial.workloads.families.translation import metrics
from timetrial.workloads.families.translation.config import (
    BEAMS,
    TranslationConfig,
    length_penalty,
    visible,
)
from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.param_spec import sinusoids
from timetrial.workloads.pytorch import layers, losses
from timetrial.workloads.pytorch.adapter import PyTorchWorkload
from timetrial.workloads.pytorch.model import PyTorchModel

_Tensors = tuple[torch.Tensor, ...]


class Attention(nn.Module):
    def __init__(self, config: TranslationConfig, execution: Execution, crosses: bool) -> None:
        super().__init__()
        self.heads, self.execution, width = config.heads, execution, config.width
        for name, parts in ({"q_proj": 1, "kv_proj": 2} if crosses else {"in_proj": 3}).items():
            self.add_module(name, nn.Linear(width, parts * width, bias=False))
        self.out_proj = nn.Linear(width, width, bias=False)
        self.dropout = nn.Dropout(config.dropout_rate)

    def project(self, name: str, x_BTD: torch.Tensor) -> _Tensors:
        parts = getattr(self, name)(x_BTD).split(x_BTD.shape[-1], dim=-1)
        return tuple(layers.to_heads(part, self.heads) for part in parts)

    def forward(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, seen: torch.Tensor | None
    ) -> torch.Tensor:
        if seen is not None:  # A query that sees nothing takes the mean of all values.
            sees_any = seen.any(-1, keepdim=True)
            q, seen = q * sees_any, seen | ~sees_any
        return self.out_proj(layers.attend(q, k, v, self.execution, seen, self.dropout))


class Layer(nn.Module):
    def __init__(self, config: TranslationConfig, execution: Execution, crosses: bool) -> None:
        super().__init__()
        self.self_attn = Attention(config, execution, crosses=False)
        if crosses:
            self.multihead_attn = Attention(config, execution, crosses=True)
        self.linear1 = nn.Linear(config.width, config.mlp_width)
        self.linear2 = nn.Linear(config.mlp_width, config.width)
        self.norm1, self.norm2 = layers.layer_norm(config.width), layers.layer_norm(config.width)
        if crosses:
            self.norm3 = layers.layer_norm(config.width)
        self.dropout = nn.Dropout(config.dropout_rate)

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
        normed = self.norm1(x_BTD).flatten(0, 1)[:, None] if cache else self.norm1(x_BTD)
        q, k, v = self.self_attn.project("in_proj", normed)
        k, v = cache(k, v) if cache else (k, v)
        x_BTD = x_BTD + self.dropout(self.self_attn(q, k, v, seen)).view(x_BTD.shape)
        if source:
            (q,) = self.multihead_attn.project("q_proj", self.norm2(x_BTD))
            x_BTD = x_BTD + self.dropout(self.multihead_attn(q, *source))
        hidden = self.linear1((self.norm3 if source else self.norm2)(x_BTD)).relu()
        return x_BTD + self.dropout(self.linear2(self.dropout(hidden)))


class Stack(nn.Module):
    def __init__(self, config: TranslationConfig, execution: Execution, crosses: bool) -> None:
        super().__init__()
        self.layers: Any = nn.ModuleList(
            Layer(config, execution, crosses) for _ in range(config.layers)
        )
        self.norm = layers.layer_norm(config.width)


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

    def __init__(self, config: TranslationConfig, execution: Execution) -> None:
        super().__init__()
        self.remat = execution.remat
        self.shared_embedding = nn.Embedding(config.vocab_size, config.width)
        self.encoder: Any = nn.ModuleDict({"encoder": Stack(config, execution, crosses=False)})
        self.decoder: Any = nn.ModuleDict({"decoder": Stack(config, execution, crosses=True)})
        self.dropout = nn.Dropout(config.dropout_rate)
        layers.add_table(self, "positions", sinusoids(config.length, config.width))

    def forward(self, batch: DeviceBatch) -> torch.Tensor:
        sources = self._sources(batch, visible(batch, "targets", "inputs"))
        x_BTD = self._embed(F.pad(batch["targets"], (1, 0))[:, :-1], batch.get("targets_position"))
        seen = visible(batch, "targets", "targets").tril()
        for layer, source in zip(self.decoder.decoder.layers, sources, strict=True):
            x_BTD = layers.run_block(layer, self.remat, x_BTD, seen, source)
        return self._logits(x_BTD)

    def translate(self, inputs: torch.Tensor, length: int) -> torch.Tensor:
        sources = self._sources({"inputs": inputs}, (inputs > 0)[:, None, None])
        decoding, caches = self.decoder.decoder.layers, [_Cache(length) for _ in sources]
        firsts = BEAMS * torch.arange(len(inputs), device=inputs.device)[:, None]

        def step(n: int, tokens_BW: torch.Tensor, parents_BW: torch.Tensor) -> torch.Tensor:
            x_BWD = self.shared_embedding(tokens_BW) + self.positions[n]
            for layer, source, cache in zip(decoding, sources, caches, strict=True):
                cache.follow((firsts + parents_BW).flatten())
                x_BWD = layer(x_BWD, None, source, cache)
            return self._logits(x_BWD)

        return beam_search(step, len(inputs), length, inputs.device)[0]

    def _sources(self, batch: DeviceBatch, seen: torch.Tensor) -> list[_Tensors]:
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


#: Gets the step's number, each beam's last token and the beam that it continues. Gives the logits.
Step = Callable[[int, torch.Tensor, torch.Tensor], torch.Tensor]


def beam_search(
    step: Step, rows: int, length: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's best finished translation and its score, or else its best live one."""
    live_BWT = torch.zeros(rows, BEAMS, length, dtype=torch.long, device=device)
    sums_BW = torch.full((rows, BEAMS), -torch.inf, device=device)
    sums_BW[:, 0] = 0
    best_BT, best_B = live_BWT[:, 0], sums_BW[:, 1]
    parents_BW, row = torch.zeros_like(live_BWT[..., 0]), torch.arange(rows, device=device)
    for n in range(length - 1):
        logs_BWV = step(n, live_BWT[..., n], parents_BW).float().log_softmax(-1)
        sums, places = (sums_BW[..., None] + logs_BWV).flatten(1).topk(2 * BEAMS)
        parents, tokens = places // logs_BWV.shape[-1], places % logs_BWV.shape[-1]
        extended = live_BWT[row[:, None], parents]
        extended[..., n + 1] = tokens
        ended = torch.where(tokens == EOS, sums / length_penalty(n + 1), -torch.inf)
        finished, which = ended.max(1)
        best_BT = torch.where((finished > best_B)[:, None], extended[row, which], best_BT)
        best_B = best_B.fmax(finished)
        sums_BW, kept = torch.where(tokens == EOS, -torch.inf, sums).topk(BEAMS)
        live_BWT, parents_BW = extended[row[:, None], kept], parents.gather(1, kept)
        if (best_B > sums_BW[:, 0] / length_penalty(length)).all():
            break
    has_ended = best_B > -torch.inf
    chosen_BT = torch.where(has_ended[:, None], best_BT, live_BWT[:, 0])
    return chosen_BT[:, 1:], torch.where(has_ended, best_B, sums_BW[:, 0])


def pytorch_model(config: TranslationConfig, workload: PyTorchWorkload) -> PyTorchModel:
    def forward(module: nn.Module, batch: DeviceBatch) -> torch.Tensor:
        return module({key: batch[key] for key in batch if key.startswith(("inputs", "targets"))})

    def decode(module: nn.Module, batch: DeviceBatch) -> dict[str, torch.Tensor]:
        assert isinstance(module, Transformer)
        return {"translations": module.translate(batch["inputs"], config.length)}

    return PyTorchModel(
        parameters=config.param_spec(),
        network=lambda: Transformer(config, workload.execution),
        forward=forward,
        decode=decode,
        loss=losses.ready_made("cross_entropy"),
        eval_outputs=metrics.eval_outputs,
        has_dropout=True,
    )
