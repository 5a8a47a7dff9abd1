"""Muon on the hidden layers' matrices and convolutions, with q, k, v and an LSTM's gates apart.
AdamW on the rest: embeddings, the output layer, and whatever isn't a matrix."""

import math

import jax
import optax

from timetrial.submissions.baseline_settings import MuonSettings
from timetrial.submissions.jax_matrices import as_matrix, labels, map_shared, stacked, unstacked
from timetrial.submissions.jax_recipe import from_settings
from timetrial.workloads import spec

_NEWTON_SCHULZ, _NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 5


def _orthogonalised(workload: spec.Workload, momenta: optax.Updates) -> optax.Updates:
    """Matrices of one shape go together. Each is scaled to the size of AdamW's updates."""
    updates = [
        0.2 * math.sqrt(max(stack.shape[1:])) * map_shared(workload, _newton_schulz, stack)
        for stack in stacked(workload, momenta)
    ]
    return unstacked(workload, updates, momenta)


def _newton_schulz(batch: jax.Array) -> jax.Array:
    (a, b, c), is_tall = _NEWTON_SCHULZ, batch.shape[1] > batch.shape[2]
    x = batch.mT if is_tall else batch
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x.mT if is_tall else x


def muon(
    workload: spec.Workload, settings: MuonSettings, rate: optax.Schedule
) -> optax.GradientTransformation:
    on_matrices = optax.chain(
        # Only the momentum, at a norm of 1: optax would orthogonalise every matrix on every device.
        optax.contrib.scale_by_muon(
            beta=settings.momentum,
            ns_steps=0,
            weight_dimension_numbers=lambda matrices: jax.tree.map_with_path(
                lambda path, p: as_matrix(workload, path, p), matrices
            ),
        ),
        optax.stateless(lambda momenta, _: _orthogonalised(workload, momenta)),
        optax.add_decayed_weights(settings.weight_decay),
        optax.scale_by_learning_rate(rate),
    )
    adamw = optax.adamw(rate, *settings.betas, settings.epsilon, weight_decay=settings.weight_decay)
    # The state is laid out as `optax.contrib.muon`'s, which is what checkpoints hold.
    as_optaxs = optax.partition(
        {"muon": on_matrices, "adam": adamw}, lambda tree: jax.tree.map(lambda _: "muon", tree)
    )
    kinds = labels(workload, "muon", takes_biases=True)
    return optax.partition({"muon": as_optaxs, "adamw": adamw}, kinds)


get_batch_size, init_optimizer_state, data_selection, update_params, prepare_for_eval = (
    from_settings(MuonSettings, muon)
)
