"""Emulates a mode on a device that lacks it: an fp32 product whose operands keep fewer mantissa
bits, forward and backward."""

import functools
from collections.abc import Callable

import jax
from jax import lax

from timetrial.workloads.precision import MANTISSA_BITS

#: Starts the name of the scope that such a product is in, which the mode ends.
SCOPE = "rounded_to_"


def product(
    multiply: Callable[[jax.Array, jax.Array], jax.Array], a: jax.Array, b: jax.Array, mode: str
) -> jax.Array:
    bits = MANTISSA_BITS[mode]
    a, b = _round_value(a, bits), _round_value(b, bits)
    with jax.named_scope(SCOPE + mode):
        return _round_gradient(multiply(a, b), bits)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _round_value(x: jax.Array, bits: int) -> jax.Array:
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=bits)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _round_gradient(x: jax.Array, bits: int) -> jax.Array:
    return x


_round_value.defjvp(lambda bits, x, tangent: (_round_value(x[0], bits), tangent[0]))
# JAX transposes reduce_precision into itself, so rounding the tangent rounds the gradient.
_round_gradient.defjvp(lambda bits, x, tangent: (x[0], lax.reduce_precision(tangent[0], 8, bits)))
