"""Emulates a mode on a device that lacks it: an fp32 product whose operands keep fewer mantissa
bits, forward and backward."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from timetrial.workloads.precision import MANTISSA_BITS

#: Starts the name of the scope that such a product is in, which the mode ends.
SCOPE = "rounded_to_"
#: By `Policy.half`.
DTYPES = {"bf16": jnp.bfloat16, "fp16": jnp.float16, None: jnp.float32}


def product(
    multiply: Callable[[jax.Array, jax.Array], jax.Array], a: jax.Array, b: jax.Array, mode: str
) -> jax.Array:
    a, b = _round_value(a, mode), _round_value(b, mode)
    with jax.named_scope(SCOPE + mode):
        return _round_gradient(multiply(a, b), mode)


def _rounded(x: jax.Array, mode: str) -> jax.Array:
    if mode == "fp16":  # `reduce_precision` has no subnormals, and XLA may drop a plain cast.
        return lax.optimization_barrier(x.astype(jnp.float16)).astype(x.dtype)
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=MANTISSA_BITS[mode])


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _round_value(x: jax.Array, mode: str) -> jax.Array:
    return _rounded(x, mode)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _round_gradient(x: jax.Array, mode: str) -> jax.Array:
    return x


_round_value.defjvp(lambda mode, x, tangent: (_round_value(x[0], mode), tangent[0]))
# JAX transposes either rounding into itself, so rounding the tangent rounds the gradient.
_round_gradient.defjvp(lambda mode, x, tangent: (x[0], _rounded(tangent[0], mode)))
