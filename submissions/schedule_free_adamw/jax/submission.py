"""Schedule-Free AdamW (Defazio et al., 2024).

It takes gradients at y, between the iterate z and the average x, and is evaluated at x.
Training's batch statistics are y's, so x's are measured before each eval, on the clock.
"""

from typing import Any

import jax
import optax

from timetrial.submissions import jax_statistics, recent_batches, recipe
from timetrial.submissions.baseline_settings import ScheduleFreeSettings as Settings
from timetrial.submissions.jax_recipe import schedule, train_step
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
        schedule(workload, settings, settings.rate(workload)),
        b1=1 - settings.one_minus_beta1,
        b2=settings.beta2,
        eps=settings.epsilon,
        weight_decay=settings.weight_decay,
    )
    # While the parameters are x, the state keeps y. Under batch statistics a step adds a dict of
    # the last batches, which then also keeps y's model state.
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
    settings, ((state, y), update, *kept) = Settings.of(hyperparameters), optimizer_state
    if recent_batches.are_needed(workload):
        before = kept[0] if kept else {}
        model_state = before.get("model_state", model_state)
        kept = [{"batches": recent_batches.extended(before.get("batches", ()), batch)}]
    y = current_param_container if y is None else y
    state, y, model_state, loss = train_step(
        workload, settings, update, state, y, model_state, batch, rng
    )
    recipe.log_loss(workload, loss, global_step)
    return ((state, None), update, *kept), y, model_state


_average = jax.jit(optax.contrib.schedule_free_eval_params)


def prepare_for_eval(
    workload: spec.Workload,
    current_param_container: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    optimizer_state: spec.OptimizerState,
    rng: spec.RandomState,
    **unused: Any,
) -> spec.UpdateReturn:
    (state, _), update, *kept = optimizer_state
    x, y = _average(state, current_param_container), current_param_container
    if kept:
        batches, dropout_rate = kept[0]["batches"], Settings.of(hyperparameters).dropout_rate
        kept = [{"batches": batches, "model_state": model_state}]
        model_state = jax_statistics.measure(workload, x, model_state, batches, dropout_rate, rng)
    return ((state, y), update, *kept), x, model_state
