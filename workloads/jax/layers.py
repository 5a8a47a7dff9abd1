"""The parts that several families' models have, as functions of their parameters.

Everything is written in fp32. `numerics` gives the products their mode, unless they are `exact`.
Shapes: B batch, T time, H heads, K head size, D width.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from timetrial.workloads.jax.autocast import typed_like, widened
from timetrial.workloads.jax.model import Params


@dataclasses.dataclass
class Pass:
    """What one call of a model has beside its parameters and its batch."""

    #: None outside training.
    rng: jax.Array | None
    dropout_rate: Any = 0.0
    #: The batch norms' running values, by path. The pass replaces those that it moves.
    statistics: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    uses_batch_statistics: bool = False
    remat: bool = False
    #: As `attend`, by a kernel. It returns None for inputs that the kernel doesn't take.
    kernel: Callable[..., jax.Array | None] | None = None
    #: Whether `unsaved` recomputes, which pays where memory is scarcer than arithmetic.
    saves_memory: bool = False
    mesh: Mesh | None = None

    @property
    def drops(self) -> bool:
        is_zero = isinstance(self.dropout_rate, int | float) and not self.dropout_rate
        return self.rng is not None and not is_zero

    def attend(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        visible: jax.Array | None = None,
        dropout: bool = False,
    ) -> jax.Array:
        """For queries that each see a key."""
        drops = dropout and self.drops
        fused = self.kernel(q, k, v, visible=visible, drops=drops) if self.kernel else None
        return self.attend_unfused(q, k, v, visible, dropout) if fused is None else fused

    def attend_unfused(
        self, q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array | None, dropout: bool
    ) -> jax.Array:
        """Returns (B, T, D). A query that sees no key takes the mean of all values."""
        is_kept = self._draw((*q.shape[:3], k.shape[2])) if dropout and self.drops else None

        def mix(q_BHTK: jax.Array, k_BHTK: jax.Array, v_BHTK: jax.Array) -> jax.Array:
            scores_BHTT = widened(jnp.einsum("bhqk,bhsk->bhqs", q_BHTK, k_BHTK))
            scores_BHTT /= math.sqrt(q_BHTK.shape[-1])
            if visible is not None:
                scores_BHTT = jnp.where(visible, scores_BHTT, -1e30)
            weights_BHTT = jax.nn.softmax(scores_BHTT)
            return (weights_BHTT if is_kept is None else self._keep(weights_BHTT, is_kept)) @ v_BHTK

        mixed_BTHK = self.unsaved(mix, q, k, v).swapaxes(1, 2)
        return mixed_BTHK.reshape(*mixed_BTHK.shape[:2], -1)

    def unsaved(self, function: Callable[..., Any], *inputs: Any) -> Any:
        """Calls a function that draws nothing. Only its inputs and its result need be kept."""
        if not self.saves_memory:
            return function(*inputs)
        # Without the barrier, XLA may keep something from inside in place of the result.
        return lax.optimization_barrier(jax.checkpoint(function)(*inputs))

    def key(self) -> jax.Array:
        assert self.rng is not None
        self.rng, key = jax.random.split(self.rng)
        return key

    def drop(self, x: jax.Array, shape: tuple[int, ...] | None = None) -> jax.Array:
        """A mask of another `shape` is broadcast."""
        return self._keep(x, self._draw(shape or x.shape)) if self.drops else x

    def _draw(self, shape: tuple[int, ...]) -> jax.Array:
        return jax.random.bernoulli(self.key(), 1.0 - self.dropout_rate, shape)

    def _keep(self, x: jax.Array, is_kept: jax.Array) -> jax.Array:
        rate = self.dropout_rate
        return typed_like(x, jnp.where(is_kept, x / jnp.where(rate < 1, 1 - rate, 1), 0))

    def block(self, function: Callable[..., jax.Array], *inputs: Any) -> jax.Array:
        """Calls `function(pass, *inputs)`, which has no batch norm, as --remat asks."""

        def run(rng: jax.Array | None, *inputs: Any) -> jax.Array:
            return function(dataclasses.replace(self, rng=rng), *inputs)

        key = None if self.rng is None else self.key()
        return (jax.checkpoint(run) if self.remat else run)(key, *inputs)

    def move(self, path: str, mean: jax.Array, variance: jax.Array, decay: float) -> None:
        for name, new in ((f"{path}/mean", mean), (f"{path}/var", variance)):
            old = self.statistics[name]
            self.statistics[name] = decay * old + (1 - decay) * lax.stop_gradient(new)

    def running(self, path: str) -> tuple[jax.Array, jax.Array]:
        return self.statistics[f"{path}/mean"], self.statistics[f"{path}/var"]


def exact_matmul(x: jax.Array, matrix: Any) -> jax.Array:
    """fp32 in every mode."""
    return jnp.matmul(x, matrix, precision="highest")


def exact_dense(p: Params, x: jax.Array) -> jax.Array:
    return exact_matmul(x, p["kernel"].reshape(x.shape[-1], -1)) + p["bias"]


def dense(p: Params, x: jax.Array) -> jax.Array:
    y = x @ p["kernel"].reshape(x.shape[-1], -1)
    return y + p["bias"].ravel() if "bias" in p else y


def convolution(p: Params, x: jax.Array, stride: int = 1, padding: Any = None) -> jax.Array:
    """Channels last. By default it pads half a window all round."""
    kernel = p["kernel"]
    padding = padding or [(size // 2, size // 2) for size in kernel.shape[:2]]
    axes = ("NHWC", "HWIO", "NHWC")
    y = lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=axes)
    return y + p["bias"] if "bias" in p else y


def masked(x: jax.Array, is_real: jax.Array) -> jax.Array:
    return typed_like(x, x * is_real)


def standardise(x: jax.Array, axes: Any, epsilon: float) -> jax.Array:
    centred = x - x.mean(axes, keepdims=True)
    return centred * lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + epsilon)


def layer_norm(p: Params, x: jax.Array, gain_offset: float = 0) -> jax.Array:
    return standardise(x, -1, 1e-6) * (p["scale"] + gain_offset) + p["bias"]


def to_heads(p: Params, x_BTD: jax.Array) -> jax.Array:
    """Returns (B, H, T, K)."""
    return dense(p, x_BTD).reshape(*x_BTD.shape[:2], *p["kernel"].shape[1:]).swapaxes(1, 2)
