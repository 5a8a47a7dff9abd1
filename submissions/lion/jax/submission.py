"""Lion (Chen et al., 2023), which moves each weight by the sign of its momentum."""

import optax

from timetrial.submissions.baseline_settings import LionSettings
from timetrial.submissions.jax_recipe import from_settings
from timetrial.workloads import spec


def lion(
    workload: spec.Workload, settings: LionSettings, rate: optax.Schedule
) -> optax.GradientTransformation:
    return optax.lion(rate, *settings.betas, weight_decay=settings.weight_decay)


get_batch_size, init_optimizer_state, data_selection, update_params, prepare_for_eval = (
    from_settings(LionSettings, lion)
)
