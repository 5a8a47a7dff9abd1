"""Finds the layers that an 8 or 4-bit mode covers, in a function that knows nothing of the mode.

A layer is a product of a weight with something else. A weight is a parameter, or what the model
computes from parameters and constants alone, such as a transpose, a slice or a normalised copy.
"""

import dataclasses
import functools
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from timetrial.workloads.jax import autocast, programs, quantised
from timetrial.workloads.jax.autocast import Value
from timetrial.workloads.jax.model import FROZEN, Params, State


def sources(params: Params, state: State) -> list[tuple[str, ...]]:
    """For each leaf of the two: its `Value.sources`."""
    found: list[tuple[str, ...]] = []
    for (place, *path), leaf in programs.by_path((params, state)).items():
        is_weight = jnp.ndim(leaf) > 1 and (place == "0" or path[0] == FROZEN)
        found.append(("/".join(path[place == "1" :]),) if is_weight else ())
    return found


@dataclasses.dataclass(frozen=True)
class Mode:
    """An `autocast.Replacement`, for one call of the model."""

    run: quantised.Pass
    #: The paths of the parameters that may be covered.
    paths: Collection[str]
    otherwise: autocast.Replacement

    def __call__(self, equation: core.JaxprEqn, a: Value, b: Value) -> jax.Array:
        is_dense = equation.primitive is core.primitives.dot_general_p
        y = (self._dense if is_dense else self._convolution)(equation, a, b)
        return self.otherwise(equation, a, b) if y is None else y

    def _covers(self, x: Value, weight: Value, sides: list[int]) -> bool:
        recipe = self.run.policy.recipe
        assert recipe
        if not weight.sources or x.sources or not x.array.size:
            return False
        return all(path in self.paths for path in weight.sources) and recipe.fits(sides)

    def _dense(self, equation: Any, a: Value, b: Value) -> jax.Array | None:
        summed, stacked = equation.params["dimension_numbers"]
        is_on_the_left = bool(a.sources)
        x, weight = (b, a) if is_on_the_left else (a, b)
        of_x, of_weight = reversed(summed) if is_on_the_left else summed
        inputs = math.prod(weight.array.shape[axis] for axis in of_weight)
        sides = [inputs, weight.array.size // max(inputs, 1)]
        if stacked[0] or not self._covers(x, weight, sides):
            return None
        count = len(of_x)
        rows = jnp.moveaxis(x.array, of_x, range(-count, 0))
        kernel = jnp.moveaxis(weight.array, of_weight, range(count))
        operands = (rows.reshape(-1, inputs), kernel.reshape(sides))
        y = quantised.product(
            quantised.Dense(), *operands, self.run, weight.sources or (), weight.turn
        )
        return (y.T if is_on_the_left else y).reshape(equation.outvars[0].aval.shape)

    def _convolution(self, equation: Any, x: Value, weight: Value) -> jax.Array | None:
        params, axes = equation.params, equation.params["dimension_numbers"]
        is_plain = params["feature_group_count"] == params["batch_group_count"] == 1
        sides = [weight.array.shape[axis] for axis in axes.rhs_spec[:2]]
        if not (is_plain and self._covers(x, weight, sides)):
            return None
        params = params | {"precision": (lax.Precision.DEFAULT,) * 2}
        kind = quantised.Convolution(functools.partial(equation.primitive.bind, **params), axes)
        return quantised.product(
            kind, x.array, weight.array, self.run, weight.sources or (), weight.turn
        )
