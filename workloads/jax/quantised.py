"""A layer's three products in an 8 or 4-bit mode. `pytorch.quantised` mirrors it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from timetrial.workloads import formats
from timetrial.workloads.jax import autocast, quantiser, rounding
from timetrial.workloads.jax.quantiser import Scaled
from timetrial.workloads.precision import Policy

#: Starts the name of a scope that tells the audit how many FLOPs its products count as.
FLOPS_SCOPE = "counts_as_"


@dataclasses.dataclass
class Pass:
    """What the covered layers share in one call of a model."""

    policy: Policy
    #: Seeds stochastic rounding.
    rng: Any = None
    #: To count lost values: zeros for each weight's path, whose gradient will be the counts.
    tallies: Mapping[str, jax.Array] | None = None
    #: Gets the path of each parameter in those layers.
    weights: set[str] = dataclasses.field(default_factory=set)
    layers_run: int = 0


class Dense:
    #: The rows and the features of the input and of the result, and a weight's outputs and inputs.
    input_axes, result_axes, weight_axes = (0, 1), (0, 1), (1, 0)

    def forward(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        return jnp.matmul(x, kernel, precision="default")

    def by_input(self, gradient: jax.Array, kernel: jax.Array, x: jax.Array) -> jax.Array:
        return self.forward(gradient, kernel.T)

    def by_weight(self, gradient: jax.Array, x: jax.Array, kernel: jax.Array) -> jax.Array:
        # XLA:CPU's fast library doesn't take a product over the left operand's rows.
        return self.forward(lax.optimization_barrier(x.T), gradient)


class Convolution:
    def __init__(self, forward: Callable[..., jax.Array], axes: Any) -> None:
        """`axes` are its `lax.ConvDimensionNumbers`."""
        self.forward = forward
        self.input_axes, self.weight_axes, self.result_axes = (each[:2] for each in axes)

    def by_input(self, gradient: jax.Array, kernel: jax.Array, x: jax.Array) -> jax.Array:
        like = jax.typeof(x.astype(jnp.float32))
        return jax.linear_transpose(lambda x: self.forward(x, kernel), like)(gradient)[0]

    def by_weight(self, gradient: jax.Array, x: jax.Array, kernel: jax.Array) -> jax.Array:
        like = jax.typeof(kernel.astype(jnp.float32))
        return jax.linear_transpose(lambda kernel: self.forward(x, kernel), like)(gradient)[0]


def linear(
    x: jax.Array, kernel: jax.Array, run: Pass, sources: Sequence[str] = (), axes: int = 1
) -> jax.Array:
    """`tensordot(x, kernel, axes)`, in bf16."""
    inputs = math.prod(kernel.shape[:axes])
    rows = product(Dense(), x.reshape(-1, inputs), kernel.reshape(inputs, -1), run, sources)
    return rows.reshape(*x.shape[: x.ndim - axes], *kernel.shape[axes:])


def product(
    kind: Dense | Convolution,
    x: jax.Array,
    kernel: jax.Array,
    run: Pass,
    sources: Sequence[str] = (),
    turn: Any = 0,
) -> jax.Array:
    """`sources` are the parameters that the kernel is made from. `turn` counts a loop's rounds."""
    run.layers_run += 1
    run.weights.update(sources)
    is_key = isinstance(run.rng, jax.Array) and jnp.issubdtype(run.rng.dtype, jax.dtypes.prng_key)
    words = jax.random.key_data(run.rng) if is_key else [] if run.rng is None else run.rng
    seed = jnp.uint32(run.layers_run)
    for word in (*words, turn):
        seed = formats.scramble(seed) ^ jnp.asarray(word).astype(jnp.uint32)
    tally = sum(run.tallies[path] for path in sources) if run.tallies else None
    return _products(_Layer(kind, run.policy, tally is not None), x, kernel, seed, tally)


class _Layer:
    def __init__(self, kind: Any, policy: Policy, counts: bool) -> None:
        assert policy.recipe
        self._kind, self._mode, self._recipe = kind, policy.mode, policy.recipe
        self._counts = counts

    def forward(self, x: jax.Array, kernel: jax.Array, seed: jax.Array) -> jax.Array:
        operands = self._forward_operands(x, kernel, seed)
        with jax.named_scope(rounding.SCOPE + self._mode):
            return autocast.narrowed(self._multiply(self._kind.forward, *operands))

    def backward(self, saved: tuple[jax.Array, ...], gradient: jax.Array) -> tuple[Any, ...]:
        (x, kernel, seed), recipe, kind = saved, self._recipe, self._kind
        (rows, _), (result_rows, features) = kind.input_axes, kind.result_axes
        tally: list[jax.Array] | None = [] if self._counts else None
        if self._counts:
            self._forward_operands(x, kernel, seed, tally)
        rounded = quantiser.quantise(gradient, recipe.gradient, [features], _seed(seed, 0), tally)
        with jax.named_scope(rounding.SCOPE + self._mode):
            by_input = self._multiply(
                kind.by_input, rounded, self._weight(kernel, 0, seed, tally), x
            )
        flops = 2 * gradient.size // gradient.shape[features] * kernel.size
        mixed = x
        if recipe.hadamard:
            with jax.named_scope(f"{FLOPS_SCOPE}0"):
                gradient = quantiser.hadamard(gradient, recipe.hadamard, result_rows)
                mixed = quantiser.hadamard(x, recipe.hadamard, rows)
        rounded = quantiser.quantise(
            gradient, recipe.gradient, [result_rows], _seed(seed, 1), tally
        )
        other = quantiser.quantise(mixed, recipe.input, [rows], _seed(seed, 2), tally)
        with jax.named_scope(rounding.SCOPE + self._mode), jax.named_scope(f"{FLOPS_SCOPE}{flops}"):
            by_weight = self._multiply(kind.by_weight, rounded, other, kernel)
        by_input = autocast.narrowed(by_input).astype(x.dtype)
        return by_input, by_weight.astype(kernel.dtype), None, sum(tally) if tally else None

    def _forward_operands(
        self, x: jax.Array, kernel: jax.Array, seed: jax.Array, tally: Any = None
    ) -> tuple[Scaled, Scaled]:
        features = self._kind.input_axes[1:]
        rounded = quantiser.quantise(x, self._recipe.input, features, _seed(seed, 3), tally)
        return rounded, self._weight(kernel, 1, seed, tally)

    def _weight(self, kernel: jax.Array, summed: int, seed: jax.Array, tally: Any) -> Scaled:
        cast, axes = self._recipe.weight, self._kind.weight_axes
        axes = axes if cast.is_square else [axes[summed]]
        return quantiser.quantise(kernel, cast, axes, _seed(seed, 4), tally)

    def _multiply(self, multiply: Any, a: Scaled, b: Scaled, *like: jax.Array) -> jax.Array:
        return multiply(a[0], b[0], *like) * (a[1] * b[1])


def _seed(seed: jax.Array, operand: int) -> jax.Array:
    return formats.scramble(formats.scramble(seed) + np.uint32(operand))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _products(layer: _Layer, x: jax.Array, kernel: jax.Array, seed: Any, tally: Any) -> jax.Array:
    return layer.forward(x, kernel, seed)


_products.defvjp(lambda layer, *given: (layer.forward(*given[:3]), given[:3]), _Layer.backward)
