"""What a traced program tells of its results, which are in the order of their tree's leaves."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval


def by_path(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> dict[tuple[str, ...], Any]:
    return {
        tuple(jax.tree_util.keystr((key,), simple=True) for key in path): leaf
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)
    }


def is_computed(program: core.Jaxpr) -> list[bool]:
    """For each result: whether it is more than an argument that is handed back."""
    arguments = set(map(id, program.invars))
    return [id(result) not in arguments for result in program.outvars]


def is_used_for(program: core.Jaxpr, place: int) -> list[bool]:
    """For each result: whether it is the one at that place, or goes into it."""
    needed, _ = partial_eval.dce_jaxpr(program, [n == place for n in range(len(program.outvars))])
    used = {id(value) for equation in needed.eqns for value in equation.invars}
    return [n == place or id(result) in used for n, result in enumerate(program.outvars)]


def zero_gradients(traced: Any, place: int, count: int) -> list[bool]:
    """For the first arguments: whether that result doesn't use them, or stops their gradient."""

    def total(*arguments: Any) -> jax.Array:
        return jax.numpy.sum(core.jaxpr_as_fun(traced)(*arguments)[place])

    program = jax.make_jaxpr(jax.grad(total, tuple(range(count))))(*traced.in_avals).jaxpr
    makers = {id(result): each for each in program.eqns for result in each.outvars}

    def is_zero(value: Any) -> bool:
        sources = makers[id(value)].invars if id(value) in makers else [value]
        return bool(sources) and all(isinstance(x, core.Literal) and not x.val for x in sources)

    return list(map(is_zero, program.outvars))


def last_to_meet_data(program: core.Jaxpr, weights: int, data: int) -> int | None:
    """Which of the first `weights` arguments is the last to be combined with the last `data`."""
    of_data = set(map(id, program.invars[-data:]))
    origins, last = {id(value): n for n, value in enumerate(program.invars[:weights])}, None
    for equation in program.eqns:
        found = [origins[id(x)] for x in equation.invars if id(x) in origins]
        if not of_data.isdisjoint(map(id, equation.invars)):
            of_data.update(map(id, equation.outvars))
            last = max(found, default=last)
        elif found:
            origins |= dict.fromkeys(map(id, equation.outvars), max(found))
    return last


def count_draws(program: core.Jaxpr) -> int:
    """Of random numbers."""
    inner = (part for each in program.eqns for part in core.jaxprs_in_params(each.params))
    own = sum(each.primitive.name == "random_bits" for each in program.eqns)
    return own + sum(map(count_draws, inner))
