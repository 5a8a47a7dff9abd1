"""Muon as AlgoPerf's entries have it, for leaderboard_entries.py. It is not the baseline `muon`.

It has its own rate and decay, multiplies a tall matrix's update by sqrt(rows / columns), and
takes every matrix but the embeddings.
"""

import dataclasses
from typing import Any

import jax
import optax
from optax.contrib import MuonDimensionNumbers

from timetrial.submissions import jax_matrices, jax_recipe, recipe
from timetrial.workloads import spec

_ADAMS = (spec.ParameterType.EMBEDDING, spec.ParameterType.ATTENTION_BIAS)


@dataclasses.dataclass(frozen=True)
class Settings(recipe.BaselineSettings):
    """The inherited rate, betas and decay are Adam's."""

    adam_nesterov: bool = False
    muon_rate: float = 0.01
    muon_decay: float = 0.0
    muon_momentum: float = 0.9
    muon_nesterov: bool = True


def muon(
    workload: spec.Workload, settings: Settings, rate: optax.Schedule
) -> optax.GradientTransformation:
    def axes(path: jax.tree_util.KeyPath, p: jax.Array) -> MuonDimensionNumbers:
        usual = MuonDimensionNumbers(tuple(range(p.ndim - 1)), -1)
        return jax_matrices.as_matrix(workload, path, p) or usual

    def label(kind: spec.ParameterType, size: Any) -> str:
        return "adam" if len(size.shape_tuple) < 2 or kind in _ADAMS else "muon"

    on_matrices = optax.contrib.muon(
        jax_recipe.schedule(workload, settings, settings.muon_rate),
        beta=settings.muon_momentum,
        weight_decay=settings.muon_decay,
        nesterov=settings.muon_nesterov,
        muon_weight_dimension_numbers=lambda matrices: jax.tree.map_with_path(axes, matrices),
    )
    adam = optax.adamw(
        rate, *settings.betas, weight_decay=settings.weight_decay, nesterov=settings.adam_nesterov
    )
    labels = jax.tree.map(label, workload.model_params_types, workload.param_shapes)
    return optax.partition({"muon": on_matrices, "adam": adam}, labels)


get_batch_size, init_optimizer_state, data_selection, update_params, prepare_for_eval = (
    jax_recipe.from_settings(Settings, muon)
)
