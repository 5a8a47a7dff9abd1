"""SGD."""

import jax

from timetrial.submissions import jax_gradients, recipe

get_batch_size, data_selection = recipe.get_batch_size, recipe.data_selection
_gradients = jax.jit(jax_gradients.gradients, static_argnums=0)


def init_optimizer_state(workload, model_params, model_state, hyperparameters, rng):
    return {}


def update_params(workload, current_param_container, model_state, batch, rng, **unused):
    _, grads, model_state = _gradients(workload, current_param_container, model_state, batch, rng)
    return {}, jax.tree.map(lambda p, g: p - 0.01 * g, current_param_container, grads), model_state
