"""The step of plain: optax's AdamW in one jitted function, then a wait for the device."""

import functools
from typing import Any

import jax
import optax

from timetrial.submissions.jax_gradients import gradients
from timetrial.workloads import spec
from timetrial.workloads.model import DeviceBatch


def get_batch_size(workload_name: str) -> None:
    """`bench` sets it."""


def init_optimizer_state(
    workload: spec.Workload, model_params: spec.ParameterContainer, *unused: Any
) -> spec.OptimizerState:
    optimizer = optax.adamw(1e-4, weight_decay=0.1)
    return optimizer.init(model_params), optimizer.update


def data_selection(workload: spec.Workload, input_queue: Any, *unused: Any) -> Any:
    return next(input_queue)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=(2, 3, 4))
def _train_step(
    workload: spec.Workload,
    update: optax.TransformUpdateFn,
    state: optax.OptState,
    params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    batch: DeviceBatch,
    rng: spec.RandomState,
) -> tuple[optax.OptState, spec.ParameterContainer, spec.ModelAuxiliaryState, jax.Array]:
    loss, grads, model_state = gradients(workload, params, model_state, batch, rng)
    updates, state = update(grads, state, params)
    return state, optax.apply_updates(params, updates), model_state, loss


def update_params(
    workload: spec.Workload,
    current_param_container: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    batch: dict[str, spec.Tensor],
    optimizer_state: spec.OptimizerState,
    rng: spec.RandomState,
    **unused: Any,
) -> spec.UpdateReturn:
    state, update = optimizer_state
    state, params, model_state, loss = _train_step(
        workload, update, state, current_param_container, model_state, batch, rng
    )
    loss.block_until_ready()
    return (state, update), params, model_state
