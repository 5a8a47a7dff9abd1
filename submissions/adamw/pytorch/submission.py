"""AdamW with a linear warm-up and a cosine decay to zero."""

from typing import Any

import torch

from timetrial.submissions import recipe
from timetrial.submissions.pytorch_recipe import backward, trainable, warmup_and_cosine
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
    optimizer = torch.optim.AdamW(
        trainable(model_params),
        lr=settings.rate(workload),
        betas=settings.betas,
        eps=settings.epsilon,
        weight_decay=settings.weight_decay,
        fused=True,
    )
    return {"optimizer": optimizer, "scheduler": warmup_and_cosine(workload, settings, optimizer)}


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
    loss = backward(workload, Settings.of(hyperparameters), current_param_container, batch, rng)
    optimizer_state["optimizer"].step()
    optimizer_state["scheduler"].step()
    recipe.log_loss(workload, loss, global_step)
    return optimizer_state, current_param_container, model_state
