"""The compiler's account of a JAX plug-in's jitted step, and a bare matmul to compare with."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from timetrial.benchmarks.plan import costs
from timetrial.common import patching
from timetrial.runners.trials.setup import Setup
from timetrial.submissions import jax_recipe
from timetrial.workloads.jax import rounding
from timetrial.workloads.jax.adapter import JaxWorkload


def of_step(setup: Setup, step: Callable[[], object]) -> dict[str, Any]:
    module, name, function = next(
        (module, name, member)
        for module in (setup.plugin.module, jax_recipe)
        for name, member in vars(module).items()
        if isinstance(member, jax.stages.Wrapped)
    )
    programs = []

    def watched(*arguments: Any, **keywords: Any) -> Any:
        # Before the call, which donates its arguments. JAX has this compilation cached.
        programs.append(function.lower(*arguments, **keywords).compile())
        return function(*arguments, **keywords)

    with patching.attributes(module, **{name: watched}):
        step()
    return costs.of_compiled(programs[0])


def matmuls(workload: JaxWorkload, side: int) -> list[Callable[[], object]]:
    """Functions that multiply two squares on each device, and wait for the result.

    An fp32 product has the process's precision, and an emulated mode multiplies in fp32.
    """
    policy = workload.precision
    half = policy.half if policy.realisation == policy.half else None

    def square(count: int, sharding: jax.sharding.Sharding) -> jax.Array:
        shape, dtype = (count * side, side), rounding.DTYPES[half]
        draw = jax.jit(jax.random.normal, static_argnums=(1, 2), out_shardings=sharding)
        return draw(jax.random.key(0), shape, dtype)

    a, b = square(workload.device_count, workload.batch_sharding), square(1, workload.replicated)
    # On a CPU, only a product into fp32 uses the bf16 instructions.
    result_type = jnp.float32 if workload.platform == "cpu" else a.dtype
    precision = "default" if half else None
    multiply = jax.jit(partial(jnp.matmul, precision=precision, preferred_element_type=result_type))
    return [lambda: multiply(a, b).block_until_ready()]
