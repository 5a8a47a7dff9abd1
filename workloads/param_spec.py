"""A model's parameters, described once in NumPy: their names, order, types and initial values in
PyTorch, and how JAX's tree follows from those."""

import collections
import dataclasses
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import numpy.typing

from timetrial.workloads.formats import Recipe
from timetrial.workloads.spec import ParameterType as Type

#: Draws a tensor of a shape. NumPy guarantees RandomState's stream across releases.
Initial = Callable[[np.random.RandomState, tuple[int, ...]], np.ndarray]

#: A trial's seed for the weights, as 32-bit words.
Seed = np.typing.ArrayLike
NamedArrays = Iterable[tuple[str, np.ndarray]]

_STD_OF_TRUNCATED_NORMAL = 0.87962566103423978
_HEAD_TYPES = {"query": Type.ATTENTION_Q, "key": Type.ATTENTION_K, "value": Type.ATTENTION_V}
_STACKED_TYPES = {
    ("query", "key", "value"): Type.ATTENTION_QKV,
    ("key", "value"): Type.ATTENTION_KV,
}


def as_words(seed: Seed) -> list[int]:
    return [int(word) % 2**32 for word in np.ravel(seed)]


def constant(value: float) -> Initial:
    return lambda draws, shape: np.full(shape, value)


def normal(std: float) -> Initial:
    return lambda draws, shape: std * draws.standard_normal(shape)


def uniform(low: float, high: float) -> Initial:
    return lambda draws, shape: draws.uniform(low, high, shape)


def lecun(draws: np.random.RandomState, shape: tuple[int, ...]) -> np.ndarray:
    """Cut at two deviations, and then of variance 1 / fan-in."""
    z = draws.standard_normal(math.prod(shape))
    while len(outside := np.flatnonzero(abs(z) > 2)):
        z[outside] = draws.standard_normal(len(outside))
    return z.reshape(shape) / (_STD_OF_TRUNCATED_NORMAL * math.sqrt(math.prod(shape[1:])))


def xavier(draws: np.random.RandomState, shape: tuple[int, ...]) -> np.ndarray:
    limit = math.sqrt(6 / ((shape[0] + shape[1]) * math.prod(shape[2:])))
    return draws.uniform(-limit, limit, shape)


ZERO = constant(0)


def sinusoids(length: int, width: int) -> np.ndarray:
    """A row for each position: sines and then cosines, of periods from 1 to 10,000."""
    angles = np.arange(length)[:, None] * 1e4 ** -np.linspace(0, 1, width // 2)
    return np.concatenate((np.sin(angles), np.cos(angles)), axis=1).astype(np.float32)


def outputs_last(weight: np.ndarray) -> np.ndarray:
    """From (out, in, *window) to (*window, in, out)."""
    return weight.transpose(*range(2, weight.ndim), 1, 0)


@dataclasses.dataclass(frozen=True)
class Tensor:
    """One of PyTorch's parameters."""

    shape: tuple[int, ...]
    type: Type
    initial: Initial = ZERO
    #: How many matrices its first axis stacks, if its type doesn't tell: 4 for an LSTM's gates.
    stacked: int = 1
    #: Whether it is an embedding table, though AlgoPerf gives it another type.
    is_table: bool = False


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One of JAX's parameters."""

    shape: tuple[int, ...]
    type: Type
    #: The names of the tensors that `convert` makes it from.
    sources: tuple[str, ...] = ()
    convert: Callable[..., np.ndarray] = np.asarray


class ParamSpec:
    """A `name` is PyTorch's, with dots. A `path` is JAX's, with slashes."""

    def __init__(self, width: int, *outputs: str) -> None:
        """`width` is `spec.Workload.model_width`. `outputs` name the output layer, or its
        parameters, in either framework."""
        self.width, self.outputs = width, set(outputs)
        self.tensors: dict[str, Tensor] = {}
        self.leaves: dict[str, Leaf] = {}
        #: The widths of the batch norms, by path.
        self.statistics: dict[str, int] = {}

    @property
    def size(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())

    def is_output(self, key: str) -> bool:
        bare = re.sub(r"^((module|_orig_mod)\.)+", "", key)  # DDP's and the compiler's prefixes.
        return not self.outputs.isdisjoint((key, bare, re.sub(r"[./]\w+$", "", bare)))

    def coverable(self, recipe: Recipe) -> tuple[str, ...]:
        """The names and paths of the weights whose products an 8 or 4-bit mode may cover."""

        def may_cover(key: str, each: Tensor | Leaf) -> bool:
            is_kept_out = self.is_output(key) or each.type == Type.EMBEDDING
            return len(each.shape) > 1 and (recipe.covers_output or not is_kept_out)

        names = [name for name, tensor in self.tensors.items() if may_cover(name, tensor)]
        # A built-in JAX model may write a convolution or an LSTM with matmuls. PyTorch's decides.
        alike = {
            name
            for name in names
            if self.tensors[name].stacked == 1 and recipe.fits(self.tensors[name].shape[:2])
        }
        leaves = self.leaves.items()
        paths = [p for p, leaf in leaves if may_cover(p, leaf) and alike.issuperset(leaf.sources)]
        return (*names, *paths)

    def initial_weights(self, seed: Seed) -> NamedArrays:
        """One tensor at a time, so that a model larger than the host's memory can be sharded."""
        for index, (name, tensor) in enumerate(self.tensors.items()):
            values = tensor.initial(np.random.RandomState([*as_words(seed), index]), tensor.shape)
            yield name, np.asarray(values, np.float32)

    def in_jax(self, tensors: NamedArrays) -> NamedArrays:
        """Each leaf by its path, as soon as the tensors that it is made from have come."""
        paths, held = collections.defaultdict(list), {}
        for path, leaf in self.leaves.items():
            paths[leaf.sources].append(path)
        group_of = {name: sources for sources in paths for name in sources}
        for name, values in tensors:
            held[name] = values
            if held.keys() >= set(sources := group_of[name]):
                parts = [held.pop(source) for source in sources]
                yield from ((path, self.leaves[path].convert(*parts)) for path in paths[sources])

    def view(
        self, name: str, path: str, convert: Callable[..., Any], kind: Type | None = None
    ) -> None:
        """Adds a leaf that is all or a part of one tensor."""
        tensor = self.tensors[name]
        shape = convert(np.broadcast_to(False, tensor.shape)).shape
        self.leaves[path] = Leaf(shape, kind or tensor.type, (name,), convert)

    def add(
        self,
        name: str,
        path: str,
        tensor: Tensor,
        convert: Callable[..., Any] = np.asarray,
    ) -> None:
        self.tensors[name] = tensor
        self.view(name, path, convert)

    def layer(
        self,
        name: str,
        path: str,
        shape: tuple[int, ...],
        initial: Initial,
        bias: Initial | None = ZERO,
        kind: Type | None = None,
        weight: str = "weight",
    ) -> None:
        """A dense layer of the shape (out, in), or a convolution of (out, in, *window)."""
        kind = kind or (Type.CONV_WEIGHT if shape[2:] else Type.WEIGHT)
        self.add(f"{name}.{weight}", f"{path}/kernel", Tensor(shape, kind, initial), outputs_last)
        if bias:
            self.add(f"{name}.bias", f"{path}/bias", Tensor(shape[:1], Type.BIAS, bias))

    def layer_norm(
        self, name: str, path: str, width: int, gain: float = 1, weight: str = "weight"
    ) -> None:
        scale = Tensor((width,), Type.LAYER_NORM_SCALE, constant(gain))
        self.add(f"{name}.{weight}", f"{path}/scale", scale)
        self.add(f"{name}.bias", f"{path}/bias", Tensor((width,), Type.LAYER_NORM_BIAS, ZERO))

    def batch_norm(
        self, name: str, path: str, width: int, gain: float = 1, weight: str = "weight"
    ) -> None:
        scale = Tensor((width,), Type.BATCH_NORM_SCALE, constant(gain))
        self.add(f"{name}.{weight}", f"{path}/scale", scale)
        self.add(f"{name}.bias", f"{path}/bias", Tensor((width,), Type.BATCH_NORM_BIAS, ZERO))
        self.statistics[path] = width

    def to_heads(
        self,
        name: str,
        path: str,
        parts: tuple[str, ...],
        heads: int,
        has_bias: bool,
        initial: Initial = xavier,
    ) -> None:
        """One matrix that stacks some of `query`, `key` and `value`, which JAX keeps apart."""
        width, kind = self.width, _STACKED_TYPES.get(parts) or _HEAD_TYPES[parts[0]]
        split = (len(parts), heads, width // heads)
        self.tensors[f"{name}.weight"] = Tensor((len(parts) * width, width), kind, initial)
        if has_bias:
            self.tensors[f"{name}.bias"] = Tensor((len(parts) * width,), Type.ATTENTION_BIAS, ZERO)
        for n, part in enumerate(parts):
            self.view(
                f"{name}.weight",
                f"{path}/{part}/kernel",
                lambda weight, n=n: weight.reshape(*split, width)[n].transpose(2, 0, 1),
                _HEAD_TYPES[part],
            )
            if has_bias:
                self.view(f"{name}.bias", f"{path}/{part}/bias", lambda b, n=n: b.reshape(split)[n])

    def from_heads(self, name: str, path: str, heads: int, has_bias: bool) -> None:
        width = self.width
        weight = Tensor((width, width), Type.ATTENTION_OUT, xavier)
        self.add(
            f"{name}.weight", f"{path}/out/kernel", weight, lambda w: w.T.reshape(heads, -1, width)
        )
        if has_bias:
            self.add(
                f"{name}.bias", f"{path}/out/bias", Tensor((width,), Type.ATTENTION_BIAS, ZERO)
            )
