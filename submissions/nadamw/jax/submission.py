"""NAdamW, by default with a linear warm-up and a cosine decay to zero."""

import optax

from timetrial.submissions.jax_recipe import from_optimizer

get_batch_size, init_optimizer_state, data_selection, update_params, prepare_for_eval = (
    from_optimizer(optax.nadamw)
)
