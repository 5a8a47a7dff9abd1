"""Muon on the hidden layers' matrices and convolutions, with q, k, v and an LSTM's gates apart.
AdamW on the rest: embeddings, the output layer, and whatever isn't a matrix."""

import dataclasses
from typing import Any

import jax
import optax

from timetrial.submissions import recipe
from timetrial.submissions.jax_recipe import train_step, warmup_and_cosine
from timetrial.workloads import spec

get_batch_size, data_selection = recipe.get_batch_size, recipe.data_selection


@dataclasses.dataclass(frozen=True)
class Settings(recipe.Settings):
    """Its default learning rate is twice AdamW's."""

    momentum: float = 0.95


_BY_HEAD = (
    spec.ParameterType.ATTENTION_Q,
    spec.ParameterType.ATTENTION_K,
    spec.ParameterType.ATTENTION_V,
)


def _as_matrix(workload: spec.Workload, path: Any, p: jax.Array) -> Any:
    """Which of its axes are a matrix's inputs and outputs, or None if it is AdamW's."""
    kind: Any = workload.model_params_types
    for part in path:
        kind = kind[part.key]
    name = jax.tree_util.keystr(path, simple=True, separator="/")
    is_edge = kind == spec.ParameterType.EMBEDDING or workload.is_output_params(name)
    if is_edge or p.ndim < 2 or not 1 < p.shape[-1] < p.size:
        return None
    # A q, k or v kernel is one matrix, from the width to all of its heads.
    inputs = 1 if kind in _BY_HEAD else p.ndim - 1
    return optax.contrib.MuonDimensionNumbers(tuple(range(inputs)), tuple(range(inputs, p.ndim)))


def init_optimizer_state(
    workload: spec.Workload,
    model_params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    rng: spec.RandomState,
) -> spec.OptimizerState:
    settings = Settings.of(hyperparameters)
    rate = warmup_and_cosine(workload, settings, settings.rate(workload, times_width=1))
    muon = optax.contrib.muon(
        rate,
        beta=settings.momentum,
        weight_decay=settings.weight_decay,
        muon_weight_dimension_numbers=lambda matrices: jax.tree.map_with_path(
            lambda path, p: _as_matrix(workload, path, p), matrices
        ),
        consistent_rms=0.2,
    )
    adamw = optax.adamw(rate, *settings.betas, settings.epsilon, weight_decay=settings.weight_decay)
    labels = jax.tree.map_with_path(
        lambda path, p: "muon" if _as_matrix(workload, path, p) else "adamw", model_params
    )
    optimizer = optax.partition({"muon": muon, "adamw": adamw}, labels)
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
