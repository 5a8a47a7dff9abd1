"""DLRM in PyTorch.

Shapes: B batch, F features, D the embeddings' width.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from timetrial.workloads.dlrm import model as shared
from timetrial.workloads.dlrm.shape import CHUNKS, Shape
from timetrial.workloads.pytorch import laid_out, layers


def _mlp(sizes: list[tuple[int, int]]) -> nn.Sequential:
    pairs = ((nn.Linear(*size), nn.ReLU(inplace=True)) for size in sizes)
    return nn.Sequential(*(layer for pair in pairs for layer in pair))


class Dlrm(nn.Module):
    pairs: torch.Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.dense_features, self.vocab_size = shape.dense_features, shape.vocab_size
        for n in range(CHUNKS):
            self.register_parameter(f"embedding_chunk_{n}", nn.Parameter(torch.zeros(shape.chunk)))
        self.bot_mlp, self.top_mlp = _mlp(shape.bottom), _mlp(shape.top[:-1])
        self.top_mlp.extend([nn.Dropout(shape.dropout_rate), layers.ExactLinear(*shape.top[-1])])
        layers.add_table(self, "pairs", shape.pairs)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        # The ids are split off before anything is cast, since bf16 can't count past 256.
        ids = inputs[:, self.dense_features :].long() % self.vocab_size
        bottom_BD = self.bot_mlp(inputs[:, : self.dense_features])
        table = torch.cat([getattr(self, f"embedding_chunk_{n}") for n in range(CHUNKS)])
        embedded = F.embedding(ids, table).to(bottom_BD.dtype)
        features_BFD = torch.cat((bottom_BD[:, None], embedded), dim=1)
        products = (features_BFD @ features_BFD.mT).flatten(1).index_select(1, self.pairs)
        return self.top_mlp(torch.cat((bottom_BD, products), dim=1))


class Model(shared.Model, laid_out.Model):
    def network(self) -> nn.Module:
        return Dlrm(self.shape)

    def finish(self, batch: Any) -> Any:
        return batch | {"weights": torch.ones_like(batch["targets"])}
