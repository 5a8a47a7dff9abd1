"""The moving average of the weights in JAX. During an eval it swaps places with them."""

import functools

import jax
import jax.numpy as jnp
import optax

from timetrial.submissions import jax_statistics, recent_batches
from timetrial.submissions.recipe import Batch
from timetrial.submissions.weight_average import Average, Operations
from timetrial.workloads import spec


def _start(params: spec.ParameterContainer) -> Average:
    return {"weights": jax.tree.map(jnp.copy, params), "batches": []}


@functools.partial(jax.jit, donate_argnums=0)
def _moved(old: optax.Params, new: optax.Params, share: float) -> optax.Params:
    return jax.tree.map(lambda a, b: a + share * (b - a), old, new)


def _add(average: Average, params: spec.ParameterContainer, share: float) -> None:
    average["weights"] = _moved(average["weights"], params, share)


def _for_step(
    average: Average,
    workload: spec.Workload,
    params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    batch: Batch,
) -> spec.ModelInitState:
    if "trained" in average:
        average["weights"], params = params, average.pop("trained")
    if recent_batches.are_needed(workload):
        model_state = average.pop("trained_model_state", model_state)
        average["batches"] = recent_batches.extended(average["batches"], batch)
    return params, model_state


def _for_eval(
    average: Average,
    workload: spec.Workload,
    params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    dropout_rate: float | None,
    rng: spec.RandomState,
) -> spec.ModelInitState:
    average["trained"], params = params, average.pop("weights")
    if batches := average["batches"]:
        average["trained_model_state"] = model_state
        model_state = jax_statistics.measure(
            workload, params, model_state, batches, dropout_rate, rng
        )
    return params, model_state


OPERATIONS = Operations(_start, _add, _for_step, _for_eval)
