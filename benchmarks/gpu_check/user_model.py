"""A user's workload file, with a convolution, a batch norm, attention, an LSTM and dropout."""

from typing import Any

import numpy as np

from timetrial.workloads import task

DEFINITION = task.Definition(
    metric=task.Metric("accuracy", higher_is_better=True),
    loss="cross_entropy",
    budget_sec=600,
    step_hint=100,
    batch_size=8,
    reference_precision="tf32",
)
LENGTH, FEATURES, WIDTH, HEADS, STATE, CLASSES = 16, 16, 128, 2, 16, 8


def data() -> dict[str, task.Arrays]:
    inputs = np.random.RandomState(0).standard_normal((64, LENGTH, FEATURES))
    examples = task.Arrays(inputs=inputs, targets=inputs[:, -1, :CLASSES].argmax(1))
    return {"train": examples, "validation": examples}


def pytorch_model(dropout_rate: float = 0.0) -> Any:
    import torch
    from torch import nn

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            convolution = nn.Conv1d(FEATURES, WIDTH, 3, padding=1, bias=False)
            self.stem = nn.Sequential(convolution, nn.BatchNorm1d(WIDTH), nn.GELU())
            self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
            self.dropout = nn.Dropout(dropout_rate)
            self.lstm = nn.LSTM(WIDTH, STATE, batch_first=True)
            self.head = nn.Linear(STATE, CLASSES)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            x = self.stem(x.mT).mT
            x = x + self.dropout(self.attention(x, x, x, need_weights=False)[0])
            return self.head(self.lstm(x)[0][:, -1])

    return Model()


def jax_model(dropout_rate: float = 0.0) -> Any:
    import jax
    from flax import linen as nn

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x: jax.Array, train: bool) -> jax.Array:
            x = nn.Conv(WIDTH, (3,), use_bias=False)(x)
            x = nn.gelu(nn.BatchNorm(not train, momentum=0.9)(x))
            mixed = nn.MultiHeadDotProductAttention(HEADS)(x)
            x = x + nn.Dropout(dropout_rate, deterministic=not train)(mixed)
            states: Any = nn.RNN(nn.OptimizedLSTMCell(STATE))(x)
            return nn.Dense(CLASSES)(states[:, -1])

    return Model()
