"""Runs an fp32 function with its products replaced, and types what follows as autocast would.

The function is traced, so it makes no difference which layer, library or loop a product came from.
A replacement may return bf16 or fp16. Such a value is "narrow", and stays so through the operations
that keep their input's type in PyTorch. Any other operation gets it in fp32.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core, source_info_util

from timetrial.workloads.precision import MANTISSA_BITS

PRODUCTS = (core.primitives.dot_general_p, core.primitives.conv_general_dilated_p)
#: These only move or choose values, so they run in bf16.
_EXACT = frozenset(
    (
        *("reshape", "squeeze", "transpose", "slice", "split", "concatenate", "rev", "copy"),
        *("select_n", "max", "min", "neg", "abs", "reduce_window_max", "stop_gradient", "name"),
    )
)
#: These compute in fp32, and round their result.
_ROUNDED = frozenset(
    ("add", "sub", "mul", "div", "tanh", "logistic", "reduce_window_sum", "pad", "gather")
)


@dataclasses.dataclass(frozen=True)
class Value:
    array: Any
    #: Whether it is known to depend on the batch. If not, its gradient may be summed over devices.
    of_batch: bool = False
    is_narrow: bool = False
    #: If it is computed from parameters and constants alone: the paths of the matrices among them.
    sources: tuple[str, ...] | None = None
    #: For a weight that a loop takes from a stack: the number of the loop's round.
    turn: Any = 0

    @property
    def wide(self) -> Any:
        return self.array.astype(jnp.float32) if self.is_narrow else self.array


#: Computes an equation's product, of the two values that follow it.
Replacement = Callable[[core.JaxprEqn, Value, Value], jax.Array]


@jax.jit
def typed_like(x: Any, y: jax.Array) -> jax.Array:
    """`y`, which is narrow if and only if `x` is. For what is one operator in PyTorch."""
    return jnp.copy(y)


def widened(x: jax.Array) -> jax.Array:
    """PyTorch's `x.float()`."""
    return typed_like(0.0, x)


def narrowed(x: jax.Array, dtype: Any = jnp.bfloat16) -> jax.Array:
    """XLA drops a plain cast to bf16 and back, and with it the rounding."""
    if x.dtype == jnp.float32 and dtype == jnp.bfloat16:
        x = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=MANTISSA_BITS["bf16"])
    return x.astype(dtype)


def replacing(
    function: Callable[..., Any],
    replacement: Replacement,
    batch_argnum: int | None = None,
    sources: Sequence[tuple[str, ...]] = (),
) -> Callable[..., Any]:
    """Its results are fp32 again. A product that asks for `Precision.HIGHEST` stays as it is.

    `sources` are those of the arguments' first leaves.
    """

    def call(*arguments: Any) -> Any:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        values = [
            Value(leaf, of_batch=number == batch_argnum)
            for number, argument in enumerate(arguments)
            for leaf in jax.tree.leaves(argument)
        ]
        for place, own in enumerate(sources):
            values[place] = dataclasses.replace(values[place], sources=own)
        results = _run(program, values, replacement)
        return jax.tree.unflatten(jax.tree.structure(shapes), [each.wide for each in results])

    return call


def _run(program: Any, values: Sequence[Value], replacement: Replacement) -> list[Value]:
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    known = dict(
        zip((*jaxpr.constvars, *jaxpr.invars), (*map(_constant, constants), *values), strict=True)
    )

    def read(atom: Any) -> Value:
        return _constant(atom.val) if isinstance(atom, core.Literal) else known[atom]

    for equation in jaxpr.eqns:
        source = equation.source_info
        scope = source_info_util.current_name_stack() + source.name_stack
        with (
            source_info_util.user_context(source.traceback, name_stack=scope),
            equation.ctx.manager,
        ):
            results = _apply(equation, list(map(read, equation.invars)), replacement)
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _constant(array: Any) -> Value:
    return Value(array, sources=())


def _apply(equation: core.JaxprEqn, values: list[Value], replacement: Replacement) -> list[Value]:
    name, params = equation.primitive.name, equation.params
    if name == "jit" and params["name"] != "typed_like":
        return _run(params["jaxpr"], values, replacement)
    if name.startswith("remat"):
        return _checkpointed(params, values, replacement)
    if name == "optimization_barrier":
        return _holding(values, _bind(equation, list(map(_array, values)), params))

    of_batch, wide = any(each.of_batch for each in values), [each.wide for each in values]
    if name == "scan" and (stacked := _scanned(equation, values, replacement)) is not None:
        return [Value(x, of_batch) for x in stacked]
    origin = _origin(values)
    if _is_replaced(equation):
        result, is_weight = replacement(equation, *values), all(each.sources for each in values)
        return [Value(result, of_batch, not _is_fp32(result), *origin if is_weight else ())]
    half = next((each.array.dtype for each in values if each.is_narrow), None)
    if name == "jit":
        narrows = values[0].is_narrow
        results = [values[1].array if narrows else wide[1]]
    elif name in _EXACT and _is_narrow(equation, values):
        cast = (x.astype(half) if _is_fp32(x) else x for x in map(_array, values))
        results, narrows = _bind(equation, list(cast), params), True
    elif name == "custom_jvp_call":  # Such as `relu`.
        results = _bind(equation, wide, params)
        narrows = _is_narrow(equation, values) and _only_keeps_type(params["call_jaxpr"])
    else:
        if not name.startswith(("custom_", "pallas_")):  # Those have their own rules.
            params = {key: _replaced(part, values, replacement) for key, part in params.items()}
        results = _bind(equation, wide, params)
        narrows = name in _ROUNDED and _is_narrow(equation, values)
    return [Value(narrowed(x, half) if narrows else x, of_batch, narrows, *origin) for x in results]


def _origin(values: list[Value]) -> tuple[tuple[str, ...] | None, Any]:
    """The `sources` and the `turn` of what is computed from them. A scalar factor doesn't count."""
    unknown = (each.array for each in values if each.sources is None)
    if not all(_is_fp32(x) and not x.ndim for x in unknown):
        return None, 0
    paths = dict.fromkeys(path for each in values for path in each.sources or ())
    return tuple(paths), next((each.turn for each in values if each.sources), 0)


def _scanned(equation: Any, values: list[Value], replacement: Replacement) -> list[Any] | None:
    """The results of a loop over a stack of layers, or None for any other loop. A weight that all
    rounds share, as a recurrent layer's do, has no `sources` inside."""
    if not any(each.sources for each in values):
        return None
    params = equation.params
    body, length = params["jaxpr"], params["length"]
    # What is stacked has an axis more outside the body, and comes last.
    first = sum(jnp.ndim(v.array) == t.ndim for v, t in zip(values, body.in_avals, strict=True))
    if not any(each.sources for each in values[first:]):
        return None
    outputs = zip(equation.outvars, body.out_avals, strict=True)
    carried = sum(outside.aval.ndim == inside.ndim for outside, inside in outputs)
    shared, stacks = values[: first - carried], values[first:]

    def step(carry: list[Any], each: tuple[Any, list[Any]]) -> tuple[list[Any], list[Any]]:
        number, parts = each
        given = [
            *(Value(v.wide, v.of_batch, sources=None if v.sources else v.sources) for v in shared),
            *(Value(x, v.of_batch) for v, x in zip(values[len(shared) :], carry, strict=False)),
            *(
                Value(x, v.of_batch, sources=v.sources, turn=v.turn * length + number)
                for v, x in zip(stacks, parts, strict=True)
            ),
        ]
        results = [result.wide for result in _run(body, given, replacement)]
        return results[:carried], results[carried:]

    start, parts = ([v.wide for v in part] for part in (values[len(shared) : first], stacks))
    options = {key: params[key] for key in ("reverse", "unroll")}
    carry, stacked = lax.scan(step, start, (jnp.arange(length), parts), **options)
    return [*carry, *stacked]


def _is_replaced(equation: core.JaxprEqn) -> bool:
    return (
        equation.primitive in PRODUCTS
        and all(_is_fp32(each.aval) for each in (*equation.invars, *equation.outvars))
        and lax.Precision.HIGHEST not in jax.tree.leaves(equation.params["precision"])
    )


def _is_narrow(equation: core.JaxprEqn, values: list[Value]) -> bool:
    """Whether it has a narrow operand, and no fp32 one but scalars and a bias that is added."""
    name, wide = equation.primitive.name, []
    for atom, value in zip(equation.invars, values, strict=True):
        aval: Any = atom.aval
        is_bias = name == "add" and not value.of_batch and aval.size in aval.shape
        if _is_fp32(aval) and aval.ndim and not (value.is_narrow or is_bias):
            wide.append(value)
    gives_fp32 = all(_is_fp32(each.aval) for each in equation.outvars)
    return gives_fp32 and not wide and any(each.is_narrow for each in values)


def _only_keeps_type(program: Any) -> bool:
    return all(
        all(map(_only_keeps_type, core.jaxprs_in_params(each.params)))
        and each.primitive.name in (*_EXACT, *_ROUNDED, "jit")
        for each in program.eqns
    )


def _checkpointed(params: Any, values: list[Value], replacement: Replacement) -> list[Value]:
    """The block keeps its inputs and gives its results in their own types, so it changes none."""
    found: list[Value] = []

    def block(*arrays: Any) -> list[jax.Array]:
        found[:] = _run(params["jaxpr"], _holding(values, arrays), replacement)
        return [each.array for each in found]

    options = {key: params[key] for key in ("policy", "prevent_cse")}
    arrays = jax.checkpoint(block, **options)(*map(_array, values))
    return _holding(found, arrays)


def _holding(values: list[Value], arrays: Sequence[Any]) -> list[Value]:
    return [dataclasses.replace(v, array=x) for v, x in zip(values, arrays, strict=True)]


def _replaced(part: Any, values: list[Value], replacement: Replacement) -> Any:
    """A parameter of an equation, such as a loop's body. A loop's state and results are fp32."""
    if type(part) is tuple:
        return tuple(_replaced(each, values, replacement) for each in part)
    if not isinstance(part, core.Jaxpr | core.ClosedJaxpr) or not _has_products(part):
        return part
    types = part.in_avals
    of_batch = [each.of_batch for each in values] if len(values) == len(types) else None

    def body(*arrays: Any) -> list[jax.Array]:
        given = list(map(Value, arrays, of_batch or [False] * len(arrays)))
        return [each.wide for each in _run(part, given, replacement)]

    program = jax.make_jaxpr(jax.jit(body))(*types)  # The jit holds any constants.
    return program if isinstance(part, core.ClosedJaxpr) else program.jaxpr


def _has_products(program: Any) -> bool:
    return any(
        each.primitive in PRODUCTS or any(map(_has_products, core.jaxprs_in_params(each.params)))
        for each in program.eqns
    )


def _bind(equation: core.JaxprEqn, arrays: list[Any], params: Any) -> list[jax.Array]:
    primitive = equation.primitive
    results = primitive.bind(*arrays, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def _array(value: Value) -> Any:
    return value.array


def _is_fp32(x: Any) -> bool:
    return getattr(x, "dtype", None) == jnp.float32
