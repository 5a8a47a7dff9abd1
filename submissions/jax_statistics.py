"""The norms' running statistics for weights other than those that training ran, in JAX."""

import functools
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
from flax import traverse_util

from timetrial.submissions import jax_gradients
from timetrial.submissions.recipe import Batch
from timetrial.workloads import parameter_types, spec
from timetrial.workloads.jax.adapter import JaxWorkload
from timetrial.workloads.jax.model import FROZEN

_Arrays = dict[tuple[str, ...], jax.Array]
#: The distance between the two starts, and the share from which a statistic counts as frozen.
_FAR, _ALL = 2.0**30, 1 - 1e-6


def measure(
    workload: spec.Workload,
    params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    batches: Sequence[Batch],
    dropout_rate: float | None,
    rng: spec.RandomState,
) -> spec.ModelAuxiliaryState:
    """The state, with the mean over the batches of what each running statistic is an average of."""
    mean = _statistics(model_state)
    for number, batch in enumerate(batches):  # One by one, so that any number shares a program.
        mean = _add(workload, dropout_rate, params, model_state, batch, rng, mean, number)
    return _with(model_state, mean)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _add(
    workload: spec.Workload,
    dropout_rate: float | None,
    params: spec.ParameterContainer,
    state: spec.ModelAuxiliaryState,
    batch: Batch,
    rng: spec.RandomState,
    mean: _Arrays,
    number: int,
) -> _Arrays:
    """A pass moves a statistic part of the way to the batch's. A second start, far away, tells
    which part, so any kind of norm will do. A derivative wouldn't: NNX's norms stop it."""
    own, old = cast(JaxWorkload, workload), _statistics(state)

    def of_part(part: Batch, key: spec.RandomState) -> _Arrays:
        def after(start: _Arrays) -> _Arrays:
            given = (params, part, _with(state, start), spec.ForwardPassMode.TRAIN, key, True)
            return _statistics(workload.model_fn(*given, dropout_rate=dropout_rate)[1])

        def target(x: jax.Array, y: jax.Array) -> jax.Array:
            kept = (y[1] - y[0]) / _FAR
            return jnp.where(kept < _ALL, x + (y[0] - x) / (1 - kept), x)

        starts = jax.tree.map(lambda x: jnp.stack((x, x + _FAR)), old)
        return jax.tree.map(target, old, jax.vmap(after)(starts))

    key, size = jax.random.fold_in(rng, number), own.read_micro_batch_size()
    rows = len(jax.tree.leaves(batch["targets"])[0])
    if size is None or size * own.device_count >= rows:
        found = of_part(batch, key)
    else:
        parts = jax_gradients.micro_batches(batch, rows, size, own)
        keys = jax.random.split(key, len(parts["weights"]))
        each = jax.lax.map(lambda pair: of_part(*pair), (parts, keys))
        found = jax.tree.map(lambda x: x.mean(0), each)
    # Rounding may take a variance below zero.
    found = {path: x if "mean" in path[-1] else jnp.abs(x) for path, x in found.items()}
    mean = jax.tree.map(lambda x, y: (number * x + y) / (number + 1), mean, found)
    return jax.lax.with_sharding_constraint(mean, own.replicated)


def _statistics(state: spec.ModelAuxiliaryState) -> _Arrays:
    return {
        path: x
        for path, x in traverse_util.flatten_dict(state).items()
        if path[0] != FROZEN and parameter_types.is_statistic(path[-1]) and x.dtype == jnp.float32
    }


def _with(state: spec.ModelAuxiliaryState, statistics: _Arrays) -> spec.ModelAuxiliaryState:
    return traverse_util.unflatten_dict(traverse_util.flatten_dict(state) | statistics)
