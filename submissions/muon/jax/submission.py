"""Muon on the hidden layers' matrices and convolutions, with q, k, v and an LSTM's gates apart.
AdamW on the rest: embeddings, the output layer, and whatever isn't a matrix."""

import collections
import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from timetrial.submissions import jax_average, recipe
from timetrial.submissions.jax_recipe import make_update_params, schedule
from timetrial.submissions.weight_average import with_average
from timetrial.workloads import spec

get_batch_size, data_selection = recipe.get_batch_size, recipe.data_selection


@dataclasses.dataclass(frozen=True)
class Settings(recipe.BaselineSettings):
    """Its default learning rate is twice AdamW's."""

    momentum: float = 0.95


_BY_HEAD = (
    spec.ParameterType.ATTENTION_Q,
    spec.ParameterType.ATTENTION_K,
    spec.ParameterType.ATTENTION_V,
)
_NEWTON_SCHULZ, _NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 5


def _as_matrix(workload: spec.Workload, path: jax.tree_util.KeyPath, p: jax.Array) -> Any:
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


def _orthogonalised(workload: spec.Workload, momenta: optax.Updates) -> optax.Updates:
    """Matrices of one shape go together. Each is scaled to the size of AdamW's updates."""
    leaves, structure = jax.tree.flatten_with_path(momenta)
    by_shape: dict[tuple[int, int], dict[Any, jax.Array]] = collections.defaultdict(dict)
    for path, leaf in leaves:
        inputs = _as_matrix(workload, path, leaf).reduction_axis
        rows = math.prod(leaf.shape[: len(inputs)])
        by_shape[rows, leaf.size // rows][path] = leaf.reshape(rows, -1)
    updates: dict[Any, jax.Array] = {}
    for shape, alike in by_shape.items():
        batch = _shared_among_devices(workload, jnp.stack(list(alike.values())))
        updates |= dict(zip(alike, 0.2 * math.sqrt(max(shape)) * batch, strict=True))
    return jax.tree.unflatten(structure, [updates[path].reshape(x.shape) for path, x in leaves])


def _shared_among_devices(workload: Any, batch: jax.Array) -> jax.Array:
    """Each device orthogonalises its share, unless most of the exchange would be padding."""
    count, devices = len(batch), workload.device_count
    if 1 in (count, devices) or 2 * count < devices:
        return _newton_schulz(batch)
    as_weights = PartitionSpec(None, *workload.sharding_of(batch.shape[1:]).spec)

    def placed(x: jax.Array, axes: PartitionSpec) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, NamedSharding(workload.mesh, axes))

    padded = placed(jnp.pad(batch, ((0, -count % devices), (0, 0), (0, 0))), as_weights)
    shares = PartitionSpec("batch")
    each = jax.shard_map(_newton_schulz, mesh=workload.mesh, in_specs=shares, out_specs=shares)
    return placed(each(padded), as_weights)[:count]


def _newton_schulz(batch: jax.Array) -> jax.Array:
    (a, b, c), is_tall = _NEWTON_SCHULZ, batch.shape[1] > batch.shape[2]
    x = batch.mT if is_tall else batch
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x.mT if is_tall else x


def _init(
    workload: spec.Workload,
    model_params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    rng: spec.RandomState,
) -> spec.OptimizerState:
    settings = Settings.of(hyperparameters)
    rate = schedule(workload, settings, settings.rate(workload, times_width=1))
    on_matrices = optax.chain(
        # Only the momentum, at a norm of 1: optax would orthogonalise every matrix on every device.
        optax.contrib.scale_by_muon(
            beta=settings.momentum,
            ns_steps=0,
            weight_dimension_numbers=lambda matrices: jax.tree.map_with_path(
                lambda path, p: _as_matrix(workload, path, p), matrices
            ),
        ),
        optax.stateless(lambda momenta, _: _orthogonalised(workload, momenta)),
        optax.add_decayed_weights(settings.weight_decay),
        optax.scale_by_learning_rate(rate),
    )
    adamw = optax.adamw(rate, *settings.betas, settings.epsilon, weight_decay=settings.weight_decay)
    # The state is laid out as `optax.contrib.muon`'s, which is what checkpoints hold.
    muon = optax.partition(
        {"muon": on_matrices, "adam": adamw}, lambda tree: jax.tree.map(lambda _: "muon", tree)
    )
    labels = jax.tree.map_with_path(
        lambda path, p: "muon" if _as_matrix(workload, path, p) else "adamw", model_params
    )
    optimizer = optax.partition({"muon": muon, "adamw": adamw}, labels)
    return optimizer.init(model_params), optimizer.update


init_optimizer_state, update_params, prepare_for_eval = with_average(
    jax_average.OPERATIONS, Settings.of, _init, make_update_params(Settings.of)
)
