"""Reads the multiplying operators from a traced program. A fused kernel hides its own."""

import math
import re
from collections.abc import Iterator
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval

from timetrial.workloads.audit import COMPLEX, Operator
from timetrial.workloads.jax import autocast, quantised, rounding

_TYPES = {"bfloat16": "bf16", "float16": "fp16", "float64": "fp64"}
#: What an fp32 product is at each precision.
_ON_A_TPU = {lax.Precision.DEFAULT: "bf16", lax.Precision.HIGH: "tf32"}
_WITH_TF32 = {lax.Precision.DEFAULT: "tf32"}


def without_dead_code(program: core.Jaxpr) -> core.Jaxpr:
    """Such as the gradient of the inputs, which the compiler would drop."""
    return partial_eval.dce_jaxpr(program, [True] * len(program.outvars))[0]


def operators(
    program: core.Jaxpr, platform: str, has_tf32: bool, repeats: int = 1, scope: str = ""
) -> Iterator[Operator]:
    """A `while` loop's body counts once."""
    modes = _ON_A_TPU if platform == "tpu" else _WITH_TF32 if has_tf32 else {}
    for equation in program.eqns:
        place = f"{scope}/{equation.source_info.name_stack}"
        if equation.primitive in autocast.PRODUCTS:
            if operands := _type(equation, place, modes, is_cudnn=platform == "gpu"):
                name, flops = equation.primitive.name, repeats * _flops(equation)
                if stated := re.search(quantised.FLOPS_SCOPE + r"(\d+)", place):
                    flops = repeats * int(stated[1])
                if getattr(equation.outvars[0].aval, "dtype", None) == "complex64":
                    name, flops = COMPLEX + name, 4 * flops
                yield Operator(name, operands, flops)
        elif equation.primitive.name != "pallas_call":
            times = equation.params["length"] if equation.primitive.name == "scan" else 1
            for inner in core.jaxprs_in_params(equation.params):
                yield from operators(inner, platform, has_tf32, repeats * times, place)


def _type(equation: Any, scope: str, modes: dict[lax.Precision, str], is_cudnn: bool) -> str | None:
    atoms = equation.invars
    if is_cudnn and equation.primitive is core.primitives.conv_general_dilated_p:
        atoms = [*atoms, *equation.outvars]  # It has no mixed kernel, so XLA widens the operands.
    dtype = jax.numpy.result_type(*(each.aval.dtype for each in atoms)).name
    if dtype not in ("float32", "complex64"):
        return _TYPES.get(dtype)
    if emulated := re.search(rounding.SCOPE + r"(\w+)", scope):
        return emulated[1]
    precision = next(iter(jax.tree.leaves(equation.params["precision"])), lax.Precision.DEFAULT)
    return modes.get(precision, "fp32")


def _flops(equation: Any) -> int:
    left, right, result = (each.aval.shape for each in (*equation.invars, *equation.outvars))
    numbers = equation.params["dimension_numbers"]
    if equation.primitive is core.primitives.dot_general_p:
        return 2 * math.prod(result) * math.prod(left[axis] for axis in numbers[0][0])
    each_output = math.prod(right) // right[numbers.rhs_spec[0]]
    # The zeros that a dilation puts between the inputs aren't multiplied.
    return 2 * math.prod(result) * each_output // math.prod(equation.params["lhs_dilation"])
