"""Keeps a compiler from merging an operation with its neighbours, on one kind of device."""

import functools
from collections.abc import Callable

import jax
from jax import lax


@functools.partial(jax.jit, static_argnums=0)
def on(platform: str, x: jax.Array) -> jax.Array:
    return lax.platform_dependent(x, default=lambda x: x, **{platform: lax.optimization_barrier})


def around_bf16_matmul(multiply: Callable[..., jax.Array], a: jax.Array, b: jax.Array) -> jax.Array:
    """On a CPU, every matmul of bf16 must go through this.

    XLA:CPU leaves the operands in bf16 if its fast library takes the product as it is written. A
    later pass may fold a neighbouring transpose into it, and then no kernel is left that can run
    it ("Unsupported element type for DotThunk"). The barriers keep the neighbours out.
    """
    return on("cpu", multiply(on("cpu", a), on("cpu", b)))
