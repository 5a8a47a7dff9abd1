"""DLRM's settings, and the parameters that follow from them."""

import dataclasses
import itertools
import math

import numpy as np

from timetrial.workloads import twinned
from timetrial.workloads.layout import Layout, Leaf, Tensor, normal, uniform, xavier
from timetrial.workloads.spec import ParameterType

#: PyTorch's table is in so many parameters.
CHUNKS = 4


@dataclasses.dataclass(frozen=True)
class Shape:
    vocab_size: int
    dense_features: int
    categorical_features: int
    #: The last is the embeddings' width too.
    bottom_widths: tuple[int, ...]
    top_widths: tuple[int, ...]
    dropout_rate: float

    def __post_init__(self) -> None:
        twinned.check_multiple(self, "vocab_size", CHUNKS, str(CHUNKS))

    @property
    def chunk(self) -> tuple[int, int]:
        return self.vocab_size // CHUNKS, self.bottom_widths[-1]

    @property
    def pairs(self) -> np.ndarray:
        """The places of the upper triangle, in the flattened matrix of the features' products."""
        return np.flatnonzero(np.tri(self.categorical_features + 1).T)

    @property
    def bottom(self) -> list[tuple[int, int]]:
        """Each layer's inputs and outputs."""
        return list(itertools.pairwise((self.dense_features, *self.bottom_widths)))

    @property
    def top(self) -> list[tuple[int, int]]:
        inputs = self.bottom_widths[-1] + len(self.pairs)
        return list(itertools.pairwise((inputs, *self.top_widths, 1)))

    def layout(self) -> Layout:
        # An activation follows each layer, and the dropout comes before the last.
        last, paths = len(self.top_widths), (f"Dense_{n}" for n in itertools.count())
        names = [*(f"top_mlp.{2 * n}" for n in range(last)), f"top_mlp.{2 * last + 1}"]
        layout = Layout(max(self.top_widths), names[-1], f"Dense_{len(self.bottom) + last}")
        chunks = tuple(f"embedding_chunk_{n}" for n in range(CHUNKS))
        for name in chunks:  # AlgoPerf's plug-ins see them as plain weights in PyTorch.
            initial = uniform(0, 1 / math.sqrt(self.vocab_size))
            layout.tensors[name] = Tensor(self.chunk, ParameterType.WEIGHT, initial)
        layout.leaves["embedding_table"] = Leaf(
            (self.vocab_size, self.chunk[1]),
            ParameterType.EMBEDDING,
            chunks,
            lambda *parts: np.concatenate(parts),
        )
        for n, (inputs, outputs) in enumerate(self.bottom):
            bias = normal(outputs**-0.5)
            layout.layer(f"bot_mlp.{2 * n}", next(paths), (outputs, inputs), xavier, bias)
        for name, (inputs, outputs) in zip(names, self.top, strict=True):
            initial, bias = normal(math.sqrt(2 / (inputs + outputs))), normal(outputs**-0.5)
            layout.layer(name, next(paths), (outputs, inputs), initial, bias)
        return layout
