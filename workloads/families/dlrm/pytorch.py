"""DLRM in PyTorch.

Shapes: B batch, F features, D the embeddings' width.
"""

import torch
import torch.nn.functional as F
from torch import nn

from timetrial.workloads.families.dlrm import metrics
from timetrial.workloads.families.dlrm.config import CHUNKS, DlrmConfig
from timetrial.workloads.pytorch import layers, losses
from timetrial.workloads.pytorch.adapter import PyTorchWorkload
from timetrial.workloads.pytorch.model import PyTorchModel


def _mlp(sizes: list[tuple[int, int]]) -> nn.Sequential:
    pairs = ((nn.Linear(*size), nn.ReLU(inplace=True)) for size in sizes)
    return nn.Sequential(*(layer for pair in pairs for layer in pair))


class Dlrm(nn.Module):
    pairs: torch.Tensor

    def __init__(self, config: DlrmConfig) -> None:
        super().__init__()
        self.dense_features, self.vocab_size = config.dense_features, config.vocab_size
        for n in range(CHUNKS):
            self.register_parameter(f"embedding_chunk_{n}", nn.Parameter(torch.zeros(config.chunk)))
        self.bot_mlp, self.top_mlp = _mlp(config.bottom), _mlp(config.top[:-1])
        self.top_mlp.extend([nn.Dropout(config.dropout_rate), layers.ExactLinear(*config.top[-1])])
        layers.add_table(self, "pairs", config.pairs)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        # The ids are split off before anything is cast, since bf16 can't count past 256.
        ids = inputs[:, self.dense_features :].long() % self.vocab_size
        bottom_BD = self.bot_mlp(inputs[:, : self.dense_features])
        table = torch.cat([getattr(self, f"embedding_chunk_{n}") for n in range(CHUNKS)])
        embedded = F.embedding(ids, table).to(bottom_BD.dtype)
        features_BFD = torch.cat((bottom_BD[:, None], embedded), dim=1)
        products = (features_BFD @ features_BFD.mT).flatten(1).index_select(1, self.pairs)
        return self.top_mlp(torch.cat((bottom_BD, products), dim=1))


def pytorch_model(config: DlrmConfig, workload: PyTorchWorkload) -> PyTorchModel:
    return PyTorchModel(
        parameters=config.param_spec(),
        network=lambda: Dlrm(config),
        loss=metrics.loss(losses.ready_made("binary_cross_entropy")),
        eval_outputs=metrics.eval_outputs,
        has_dropout=True,
        preprocess=lambda batch: {**batch, "weights": torch.ones_like(batch["targets"])},
    )
