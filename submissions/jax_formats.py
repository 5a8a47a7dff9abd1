"""Narrow optimizer state and bf16 weights in JAX. `pytorch_formats` mirrors it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from timetrial.submissions import optimizer_formats
from timetrial.submissions.optimizer_formats import BLOCK_SIZE, KEPT_IN_FP32, LEAST_SIZE, LOW_BITS
from timetrial.workloads import spec

_Update = Callable[..., tuple[optax.Updates, optax.OptState]]


class Narrow(NamedTuple):
    """An array of the state between steps."""

    #: bf16 numbers or 8-bit codes, with the array's shape.
    values: jax.Array
    #: Each block's largest magnitude, negated if the block has a negative number. None for bf16.
    scales: jax.Array | None


def narrow(x: jax.Array, name: str) -> Narrow:
    if name == "bf16":
        return Narrow(x.astype(jnp.bfloat16), None)
    _, limits, guesses = optimizer_formats.code()
    blocks = _blocks(x)
    largest, is_signed = abs(blocks).max(1, keepdims=True), blocks.min(1, keepdims=True) < 0
    # On a CPU, XLA's maximum may pass over a NaN, which would then get a number's code.
    largest = jnp.where(jnp.isnan(blocks).any(1, keepdims=True), jnp.nan, largest)
    shares = blocks / jnp.where(largest == 0, 1, largest)
    upper_bits = (shares.view(jnp.int32) >> 16) & LOW_BITS
    places = _look_up(guesses, upper_bits + (is_signed.astype(jnp.int32) << 16))
    places += shares >= _look_up(limits, places)
    codes = _shaped_like(x, (places & 255).astype(jnp.uint8))
    return Narrow(codes, jnp.where(is_signed, -largest, largest))


def widen(held: Narrow) -> jax.Array:
    if held.scales is None:
        return held.values.astype(jnp.float32)
    places = _blocks(held.values).astype(jnp.int32) + ((held.scales < 0).astype(jnp.int32) << 8)
    levels = _look_up(optimizer_formats.code().levels, places)
    return _shaped_like(held.values, levels * abs(held.scales))


def _look_up(table: jax.typing.ArrayLike, places: jax.Array) -> jax.Array:
    return jnp.take(table, places, mode="clip")


def _blocks(x: jax.Array) -> jax.Array:
    return jnp.pad(x.ravel(), (0, -x.size % BLOCK_SIZE)).reshape(-1, BLOCK_SIZE)


def _shaped_like(x: jax.Array, blocks: jax.Array) -> jax.Array:
    return blocks.ravel()[: x.size].reshape(x.shape)


def _is_narrow(part: object) -> bool:
    return isinstance(part, Narrow)


def _has_narrow(state: object) -> bool:
    return any(map(_is_narrow, jax.tree.leaves(state, _is_narrow)))


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _narrowed(state: optax.OptState, name: str) -> optax.OptState:
    def one(path: jax.tree_util.KeyPath, x: jax.Array) -> Any:
        is_named = any(getattr(part, "name", None) in KEPT_IN_FP32 for part in path)
        is_kept = is_named or x.dtype != jnp.float32 or x.size < LEAST_SIZE[name]
        return x if is_kept else narrow(x, name)

    return jax.tree.map_with_path(one, state)


@dataclasses.dataclass(frozen=True)
class _NarrowUpdate:
    """Equal for one `update`, so that a step is compiled once."""

    #: Under this name, `inspect.signature` gives that of the optimizer's own function.
    __wrapped__: _Update
    name: str

    def __call__(self, grads: optax.Updates, state: Any, *rest: Any, **extra: Any) -> Any:
        wide = jax.tree.map(lambda x: widen(x) if _is_narrow(x) else x, state, is_leaf=_is_narrow)
        updates, wide = self.__wrapped__(grads, wide, *rest, **extra)
        return updates, _narrowed(wide, self.name)


def with_narrow_state(
    update: _Update, state: optax.OptState, name: str
) -> tuple[_Update, optax.OptState]:
    """An optax optimizer's `update` and its state, in the format of that name."""
    if name == "fp32":
        return update, state
    return _NarrowUpdate(update, name), state if _has_narrow(state) else _narrowed(state, name)


def _update(
    step: Callable[[], spec.UpdateReturn], params: object, name: str, was_narrow: bool
) -> tuple[spec.UpdateReturn, bool | None]:
    """`jax_recipe.train_step` narrows the state, within the update's own program."""
    returned = step()
    return returned, was_narrow or _has_narrow(returned[0])


def rounded(x: jax.Array, stream: jax.Array | None = None) -> jax.Array:
    """To the nearest bf16 value, or with a `stream` to one of the two nearest, without bias."""
    if stream is None:  # XLA may drop a cast there and back.
        return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    counters = (jnp.arange(x.size, dtype=jnp.int32) + stream).reshape(x.shape)
    bits = (x.view(jnp.int32) + optimizer_formats.noise(counters)) & ~LOW_BITS
    return jnp.where(jnp.isnan(x), x, bits.view(jnp.float32))


def _new_remainders(params: optax.Params) -> list[jax.Array]:
    return [jnp.zeros_like(p, jnp.bfloat16) for p in jax.tree.leaves(params)]


@functools.partial(jax.jit, static_argnums=2, donate_argnums=1)
def _round_weights(
    params: optax.Params, remainders: Any, name: str, rng: spec.RandomState
) -> tuple[optax.Params, Any]:
    leaves, structure = jax.tree.flatten(params)
    key = jax.random.key_data(rng).view(jnp.int32)
    for number, p in enumerate(leaves):
        whole = p.astype(jnp.float32)
        if name == "bf16_kahan":
            whole += remainders[number]
            remainders[number] = (whole - rounded(whole)).astype(jnp.bfloat16)
        stream = optimizer_formats.stream_of(key, number) if name == "bf16_stochastic" else None
        leaves[number] = rounded(whole, stream).astype(p.dtype)
    return jax.tree.unflatten(structure, leaves), remainders


OPERATIONS = optimizer_formats.Operations(_new_remainders, _round_weights, _update)
