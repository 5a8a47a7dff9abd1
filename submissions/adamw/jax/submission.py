"""AdamW with a linear warm-up and a cosine decay to zero."""

from typing import Any

import optax

from timetrial.submissions import recipe
from timetrial.submissions.jax_recipe import train_step, warmup_and_cosine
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
    rate = warmup_and_cosine(workload, settings, settings.rate(workload))
    optimizer = optax.adamw(
        rate, *settings.betas, settings.epsilon, weight_decay=settings.weight_decay
    )
    return optimizer.init(model_params), optimizer.update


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
    settings, (state, update) = Settings.of(hyperparameters), optimizer_state
    state, params, model_state, loss = train_step(
        workload, settings, update, state, current_param_container, model_state, batch, rng
    )
    recipe.log_loss(workload, loss, global_step)
    return (state, update), params, model_state
