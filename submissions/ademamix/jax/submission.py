"""AdEMAMix (Pagliardini et al., 2024): AdamW with a second, slow mean of the gradients."""

import jax.numpy as jnp
import optax

from timetrial.submissions.baseline_settings import AdEMAMixSettings
from timetrial.submissions.jax_recipe import from_settings
from timetrial.workloads import spec


def ademamix(
    workload: spec.Workload, settings: AdEMAMixSettings, rate: optax.Schedule
) -> optax.GradientTransformation:
    _, whole = settings.steps(workload)
    return optax.contrib.ademamix(
        rate,
        *settings.betas,
        b3=lambda earlier: settings.beta3_at(earlier + 1, whole, jnp.minimum),
        alpha=lambda earlier: settings.alpha_at(earlier + 1, whole, jnp.minimum),
        eps=settings.epsilon,
        weight_decay=settings.weight_decay,
    )


get_batch_size, init_optimizer_state, data_selection, update_params, prepare_for_eval = (
    from_settings(AdEMAMixSettings, ademamix)
)
