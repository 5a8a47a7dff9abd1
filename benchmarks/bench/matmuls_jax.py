"""JAX's ways to multiply two squares in a mode, on each device. Each waits for its result."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from timetrial.workloads.jax.adapter import Workload


def ways(workload: Workload, side: int) -> list[Callable[[], object]]:
    """An fp32 product has the process's precision, and an emulated mode multiplies in fp32."""
    is_bf16 = workload.precision.mode == "bf16"

    def square(count: int, sharding: Any) -> jax.Array:
        shape, dtype = (count * side, side), jnp.bfloat16 if is_bf16 else jnp.float32
        draw = jax.jit(jax.random.normal, static_argnums=(1, 2), out_shardings=sharding)
        return draw(jax.random.key(0), shape, dtype)

    a, b = square(workload.device_count, workload.batch_sharding), square(1, workload.replicated)

    def way(result_type: Any) -> Callable[[], object]:
        options = {
            "precision": "default" if is_bf16 else None,
            "preferred_element_type": result_type,
        }
        multiply = jax.jit(functools.partial(jnp.matmul, **options))
        return lambda: multiply(a, b).block_until_ready()

    # On a CPU, only a product into fp32 uses the bf16 instructions.
    return [way(jnp.float32 if workload.platform == "cpu" else a.dtype)]
