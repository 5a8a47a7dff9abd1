"""The same products, arranged for XLA:CPU."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def tensordot(x: jax.Array, kernel: jax.Array, axes: int) -> jax.Array:
    """In fp32."""
    inputs = math.prod(kernel.shape[:axes])
    product = _matmul(x.reshape(-1, inputs), kernel.reshape(inputs, -1))
    return product.reshape(*x.shape[:-axes], *kernel.shape[axes:])


@jax.custom_jvp
def _matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return jnp.matmul(x, kernel, precision="highest")


@_matmul.defjvp
def _matmul_tangent(given: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """The fast library doesn't take a product over the left operand's rows, which the kernel's
    gradient is. With the barriers, the backward pass transposes that operand first."""
    (x, kernel), (x_tangent, kernel_tangent), barrier = given, tangents, lax.optimization_barrier
    by_kernel = barrier(jnp.matmul(barrier(kernel_tangent.T), x.T, precision="highest")).T
    return _matmul(x, kernel), jnp.matmul(x_tangent, kernel, precision="highest") + by_kernel
