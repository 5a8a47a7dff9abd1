"""Applies a precision policy to a function that knows nothing of it.

fp32, and TF32 on a device that has it, need only the default matmul precision. For the other modes
each fp32 product in the traced program is replaced, so it makes no difference which layer, library
or loop it came from. One that asks for `Precision.HIGHEST` stays as it is.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from timetrial.workloads.jax import barriers, rounding
from timetrial.workloads.precision import Policy

PRODUCTS = (core.primitives.dot_general_p, core.primitives.conv_general_dilated_p)

#: Computes an equation's product, of the two arrays that follow it.
_Replacement = Callable[[core.JaxprEqn, jax.Array, jax.Array], jax.Array]


def setting(policy: Policy, has_tf32: bool) -> str:
    """The default matmul precision. For an fp32 product it is as in tf32 unless the mode is fp32.

    On a GPU `high` would be TF32 only where cuBLAS wins the autotuning.
    """
    if policy.mode == "fp32":
        return "highest"
    return "default" if has_tf32 else "high"


def governed(
    function: Callable[..., Any],
    policy: Policy,
    platform: str,
    has_tf32: bool,
    reference: bool = False,
) -> Callable[..., Any]:
    """`reference` computes the same values in a way that has forward-mode derivatives too."""
    if policy.realisation == "emulated_tf32" or (policy.mode == "bf16" and reference):
        function = _replacing(function, functools.partial(_rounded, policy.mode))
    elif policy.mode == "bf16":
        function = _replacing(function, functools.partial(_mixed, platform))

    def call(*arguments: Any) -> Any:
        with jax.default_matmul_precision(setting(policy, has_tf32)):
            return function(*arguments)

    return call


def _replacing(function: Callable[..., Any], replacement: _Replacement) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = core.jaxpr_as_fun(_replaced(program, replacement))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call


def _replaced(value: Any, replacement: _Replacement) -> Any:
    """Of a program, or of any parameter of an equation, which may hold programs."""
    if isinstance(value, core.ClosedJaxpr):
        return value.replace(jaxpr=_replaced(value.jaxpr, replacement))
    if isinstance(value, core.Jaxpr):
        return value.replace(eqns=[_equation(each, replacement) for each in value.eqns])
    return tuple(_replaced(part, replacement) for part in value) if type(value) is tuple else value


def _equation(equation: core.JaxprEqn, replacement: _Replacement) -> core.JaxprEqn:
    if equation.primitive not in PRODUCTS:
        if equation.primitive.name.startswith(("custom_", "pallas_")):  # It has its own rules.
            return equation
        params = {key: _replaced(value, replacement) for key, value in equation.params.items()}
        return equation.replace(params=params)
    types: list[Any] = [each.aval for each in (*equation.invars, *equation.outvars)]
    if any(each.dtype != jnp.float32 for each in types) or is_highest(equation):
        return equation
    # A nested jit is one equation with the same inputs and output.
    (call,) = jax.make_jaxpr(jax.jit(lambda a, b: replacement(equation, a, b)))(*types[:2]).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def is_highest(equation: core.JaxprEqn) -> bool:
    return lax.Precision.HIGHEST in jax.tree.leaves(equation.params["precision"])


def _bound(equation: core.JaxprEqn, result_type: Any = jnp.float32) -> Callable[..., jax.Array]:
    default = (lax.Precision.DEFAULT,) * 2
    changes = {"precision": default, "preferred_element_type": jnp.dtype(result_type)}
    return functools.partial(equation.primitive.bind, **equation.params | changes)


def _rounded(mode: str, equation: core.JaxprEqn, a: jax.Array, b: jax.Array) -> jax.Array:
    product = rounding.product(_bound(equation), a, b, mode)
    return _to_bf16(product) if mode == "bf16" else product


def _mixed(
    platform: str, equation: core.JaxprEqn, a: jax.Array, b: jax.Array, narrow: bool = True
) -> jax.Array:
    """bf16 operands, forward and backward. With plain casts, a weight's gradient would be bf16
    when it is summed across devices. A `narrow` result is rounded to bf16, as PyTorch's is."""
    is_convolution = equation.primitive is core.primitives.conv_general_dilated_p

    def forward(a: jax.Array, b: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        operands = (a.astype(jnp.bfloat16), b.astype(jnp.bfloat16))
        if is_convolution:  # cuDNN has no kernel from bf16 to fp32, so XLA would widen them.
            product = _bound(equation, jnp.bfloat16 if narrow else jnp.float32)(*operands)
        elif platform == "cpu":
            product = _as_stacked_matmul(equation, *operands)
        else:
            product = _bound(equation)(*operands)
        return (product.astype(jnp.bfloat16) if narrow else product).astype(jnp.float32), operands

    def backward(operands: tuple[jax.Array, ...], gradient: jax.Array) -> tuple[jax.Array, ...]:
        def by(place: int, narrow: bool) -> jax.Array:
            def pull_back(gradient: jax.Array, *operands: jax.Array) -> jax.Array:
                def linear(x: jax.Array) -> jax.Array:
                    return _bound(equation)(*operands[:place], x, *operands[place + 1 :])

                return jax.linear_transpose(linear, operands[place])(gradient)[0]

            wide = (operand.astype(jnp.float32) for operand in operands)
            return _replacing(pull_back, functools.partial(_mixed, platform, narrow=narrow))(
                gradient, *wide
            )

        # Either operand of a matmul may be the weight.
        return by(0, narrow=is_convolution), by(1, narrow=False)

    product = jax.custom_vjp(lambda a, b: forward(a, b)[0])
    product.defvjp(forward, backward)
    return product(a, b)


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


def _to_bf16(x: jax.Array) -> jax.Array:
    return x.astype(jnp.bfloat16).astype(jnp.float32)
