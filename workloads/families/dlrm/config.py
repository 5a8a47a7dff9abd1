"""DLRM's settings, and the parameters that follow from them."""

import dataclasses
import itertools
import math

import numpy as np

from timetrial.workloads.param_spec import Leaf, ParamSpec, Tensor, normal, uniform, xavier
from timetrial.workloads.settings import Rate, Size, Sizes, check_multiple
from timetrial.workloads.spec import ParameterType

#: PyTorch's table is in so many parameters.
CHUNKS = 4


@dataclasses.dataclass(frozen=True)
class DlrmConfig:
    vocab_size: Size
    dense_features: Size
    categorical_features: Size
    #: The last is the embeddings' width too.
    bottom_widths: Sizes
    top_widths: Sizes
    dropout_rate: Rate

    def __post_init__(self) -> None:
        check_multiple("vocab_size", self.vocab_size, CHUNKS)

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

    def param_spec(self) -> ParamSpec:
        # An activation follows each layer, and the dropout comes before the last.
        last, paths = len(self.top_widths), (f"Dense_{n}" for n in itertools.count())
        names = [*(f"top_mlp.{2 * n}" for n in range(last)), f"top_mlp.{2 * last + 1}"]
        spec = ParamSpec(max(self.top_widths), names[-1], f"Dense_{len(self.bottom) + last}")
        chunks = tuple(f"embedding_chunk_{n}" for n in range(CHUNKS))
        for name in chunks:  # AlgoPerf's plug-ins see them as plain weights in PyTorch.
            initial = uniform(0, 1 / math.sqrt(self.vocab_size))
            spec.tensors[name] = Tensor(self.chunk, ParameterType.WEIGHT, initial, is_table=True)
        spec.leaves["embedding_table"] = Leaf(
            (self.vocab_size, self.chunk[1]),
            ParameterType.EMBEDDING,
            chunks,
            lambda *parts: np.concatenate(parts),
        )
        for n, (inputs, outputs) in enumerate(self.bottom):
            bias = normal(outputs**-0.5)
            spec.layer(f"bot_mlp.{2 * n}", next(paths), (outputs, inputs), xavier, bias)
        for name, (inputs, outputs) in zip(names, self.top, strict=True):
            initial, bias = normal(math.sqrt(2 / (inputs + outputs))), normal(outputs**-0.5)
            spec.layer(name, next(paths), (outputs, inputs), initial, bias)
        return spec
