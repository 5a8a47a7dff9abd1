"""Applies a precision policy to a function that knows nothing of it.

fp32, and TF32 on a device that has it, need only the default matmul precision. For the other modes
`autocast` replaces each fp32 product with one from here. An 8 or 4-bit mode is bf16, from which
`covering` takes the layers that it covers.
"""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.sharding import Mesh

from timetrial.workloads.jax import autocast, barriers, covering, kernels, quantised, rounding
from timetrial.workloads.jax.autocast import Value
from timetrial.workloads.precision import Policy


def setting(policy: Policy, has_tf32: bool) -> str:
    """The default matmul precision. For an fp32 product it is as in tf32 unless the mode is fp32.

    On a GPU `high` would be TF32 only where cuBLAS wins the autotuning.
    """
    if policy.mode == "fp32":
        return "highest"
    return "default" if has_tf32 else "high"


def apply_precision(
    function: Callable[..., Any],
    policy: Policy,
    platform: str,
    has_tf32: bool,
    reference: bool = False,
    mesh: Mesh | None = None,
    batch_argnum: int | None = None,
    run: quantised.Pass | None = None,
    coverable: Collection[str] = (),
) -> Callable[..., Any]:
    """`reference` computes the same values in a way that has forward-mode derivatives too.

    Only what depends on the argument `batch_argnum` gets its gradients in 16 bits. With `run`,
    the first two arguments are the parameters and the model state, of which `coverable` names the
    weights that the policy's recipe may cover.
    """
    product: autocast.Replacement | None = None
    if policy.realisation in ("emulated_tf32", "emulated_fp16") or (policy.half and reference):
        product = functools.partial(_rounded, policy.half or policy.mode)
    elif policy.half:
        half = rounding.DTYPES[policy.half]
        product = functools.partial(_mixed, platform, mesh, half, half)

    def call(*arguments: Any) -> Any:
        with jax.default_matmul_precision(setting(policy, has_tf32)):
            if product is None:
                return function(*arguments)
            if run is None:
                return autocast.replacing(function, product, batch_argnum)(*arguments)
            mode, sources = covering.Mode(run, coverable, product), covering.sources(*arguments[:2])
            return autocast.replacing(function, mode, batch_argnum, sources)(*arguments)

    return call


def _bound(equation: core.JaxprEqn, result_type: Any = jnp.float32) -> Callable[..., jax.Array]:
    default = (lax.Precision.DEFAULT,) * 2
    changes = {"precision": default, "preferred_element_type": jnp.dtype(result_type)}
    return functools.partial(equation.primitive.bind, **equation.params | changes)


def _rounded(mode: str, equation: core.JaxprEqn, a: Value, b: Value) -> jax.Array:
    multiply = _bound(equation)
    if mode == "fp16":  # A TPU's default would round the operands again, to bf16.
        multiply = functools.partial(multiply, precision=(lax.Precision.HIGHEST,) * 2)
    product = rounding.product(multiply, a.wide, b.wide, mode)
    return product if mode == "tf32" else autocast.narrowed(product, rounding.DTYPES[mode])


def _mixed(
    platform: str,
    mesh: Mesh | None,
    half: Any,
    result_type: Any,
    equation: core.JaxprEqn,
    *values: Value,
) -> jax.Array:
    """16-bit operands, forward and backward. With plain casts, a weight's gradient would be as
    narrow when it is summed across devices."""
    is_convolution = equation.primitive is core.primitives.conv_general_dilated_p
    given = [(each.array.dtype, each.of_batch) for each in values]

    def forward(a: jax.Array, b: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        operands = (a.astype(half), b.astype(half))
        if platform == "cpu" and is_convolution:
            product = barriers.around_bf16_matmul(_bound(equation), *operands)
        elif platform == "cpu":
            product = _as_stacked_matmul(equation, *operands)
        else:  # The kernels accumulate in fp32. Asked for fp32, they would write that out in full.
            product = _bound(equation, result_type)(*operands)
        return autocast.narrowed(product, half) if result_type == half else product, operands

    def pull_back(place: int, result_type: Any, *arrays: jax.Array) -> jax.Array:
        def transposed(gradient: jax.Array, *operands: jax.Array) -> jax.Array:
            def linear(x: jax.Array) -> jax.Array:
                return _bound(equation, x.dtype)(*operands[:place], x, *operands[place + 1 :])

            return jax.linear_transpose(linear, operands[place])(gradient)[0]

        if platform != "cpu" and result_type == half:
            # With casts in it, XLA wouldn't know a convolution for cuDNN's backward kernel.
            return transposed(*(x.astype(half) for x in arrays))
        product = functools.partial(_mixed, platform, mesh, half, result_type)
        return autocast.replacing(transposed, product)(*(x.astype(jnp.float32) for x in arrays))

    def backward(operands: tuple[jax.Array, ...], gradient: jax.Array) -> tuple[jax.Array, ...]:
        def by(place: int, dtype: Any, of_batch: bool) -> jax.Array:
            if of_batch:
                return pull_back(place, half, gradient, *operands).astype(dtype)
            if place and platform == "gpu" and mesh and _splits_by_rows(equation, mesh):
                # cuDNN has no kernel from bf16 to fp32, so XLA would widen the operands.
                def one_device(gradient: jax.Array, images: jax.Array) -> jax.Array:
                    return pull_back(1, half, gradient, images, operands[1])[None].astype(
                        jnp.float32
                    )

                each = kernels.on_each_device(one_device, len(gradient), mesh)
                return each(gradient, operands[0]).sum(0).astype(dtype)
            return pull_back(place, jnp.float32, gradient, *operands).astype(dtype)

        return tuple(by(place, *operand) for place, operand in enumerate(given))

    product = jax.custom_vjp(lambda a, b: forward(a, b)[0])
    product.defvjp(forward, backward)
    return product(*(each.array for each in values))


def _splits_by_rows(equation: Any, mesh: Mesh) -> bool:
    """Whether it is a convolution of which each device can take some of the first axis."""
    if equation.primitive is not core.primitives.conv_general_dilated_p:
        return False
    axes, rows = equation.params["dimension_numbers"], equation.invars[0].aval.shape[0]
    is_first = axes.lhs_spec[0] == axes.out_spec[0] == 0
    return is_first and equation.params["batch_group_count"] == 1 and rows % mesh.size == 0


def _as_stacked_matmul(equation: Any, a: jax.Array, b: jax.Array) -> jax.Array:
    """XLA:CPU has no bf16 kernel for some other orders of the axes, and fails as it runs."""
    summed, stacked = equation.params["dimension_numbers"]

    def grouped(x: jax.Array, side: int) -> jax.Array:
        kept = [axis for axis in range(x.ndim) if axis not in (*summed[side], *stacked[side])]
        groups = [stacked[side], *([summed[1], kept] if side else [kept, summed[0]])]
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return x.transpose([axis for group in groups for axis in group]).reshape(
            sizes[sizes[0] == 1 :]
        )

    multiply = functools.partial(jnp.matmul, precision="default", preferred_element_type="float32")
    product = barriers.around_bf16_matmul(multiply, grouped(a, 0), grouped(b, 1))
    return product.reshape(equation.outvars[0].aval.shape)
