"""Schedule-Free AdamW (Defazio et al., 2024).

It takes gradients at y, between the iterate z and the average x, and is evaluated at x.
"""

from typing import Any

import jax
import optax

from timetrial.submissions import recipe
from timetrial.submissions.jax_recipe import train_step
from timetrial.submissions.recipe import Settings
from timetrial.workloads import spec

get_batch_size, data_selection = recipe.get_batch_size, recipe.data_selection


def init_optimizer_state(
    workload: spec.Workload,
    model_params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    rng: spec.RandomState,
) -> spec.OptimizerState:
    settings = Settings.of(hyperparameters)
    optimizer = optax.contrib.schedule_free_adamw(
        settings.rate(workload),
        warmup_steps=settings.steps(workload)[0],
        b1=1 - settings.one_minus_beta1,
        b2=settings.beta2,
        eps=settings.epsilon,
        weight_decay=settings.weight_decay,
    )
    # While the parameters are x, the state keeps y.
    return (optimizer.init(model_params), None), optimizer.update


def update_params(
    workload: spec.Workload,
    current_param_container: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    batch: dict[str, spec.Tensor],
    optimizer_state: spec.OptimizerState,
    global_step: int,
    rng: spec.RandomState,
    **unused: Any,
) -> spec.UpdateReturn:
    settings, ((state, y), update) = Settings.of(hyperparameters), optimizer_state
    y = current_param_container if y is None else y
    state, y, model_state, loss = train_step(
        workload, settings, update, state, y, model_state, batch, rng
    )
    recipe.log_loss(workload, loss, global_step)
    return ((state, None), update), y, model_state


_average = jax.jit(optax.contrib.schedule_free_eval_params)


def prepare_for_eval(
    current_param_container: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    optimizer_state: spec.OptimizerState,
    **unused: Any,
) -> spec.UpdateReturn:
    (state, _), update = optimizer_state
    y = current_param_container
    return ((state, y), update), _average(state, y), model_state
