"""Gives all of a Flax model's dropout layers one rate, which may be traced."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn


def at_rate(rate: Any) -> contextlib.AbstractContextManager[Any]:
    """None leaves each layer its own."""

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if isinstance(context.module, nn.Dropout) and context.method_name == "__call__":
            return _drop(context.module, rate, *args, **kwargs)
        return call(*args, **kwargs)

    return contextlib.nullcontext() if rate is None else nn.intercept_methods(intercept)


def _drop(
    layer: nn.Dropout, rate: Any, inputs: jax.Array, deterministic: Any = None, rng: Any = None
) -> jax.Array:
    if nn.merge_param("deterministic", layer.deterministic, deterministic):
        return inputs
    shared = {axis % inputs.ndim for axis in layer.broadcast_dims}
    shape = [1 if axis in shared else size for axis, size in enumerate(inputs.shape)]
    key = layer.make_rng(layer.rng_collection) if rng is None else rng
    is_kept = jax.random.bernoulli(key, 1.0 - rate, shape)
    return jnp.where(is_kept, inputs / jnp.where(rate < 1, 1 - rate, 1), 0).astype(inputs.dtype)
