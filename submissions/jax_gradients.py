"""The loss and gradients of a batch in JAX, with support for `--micro_batch_size` and FSDP."""

from collections.abc import Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from timetrial.workloads import spec
from timetrial.workloads.lm.jax.workload import Workload

__all__ = ["loss_and_gradients"]


def loss_and_gradients(
    workload: spec.Workload,
    params: spec.ParameterContainer,
    batch: Mapping[str, spec.Tensor],
    rng: spec.RandomState,
    label_smoothing: float = 0.0,
) -> tuple[jax.Array, spec.ParameterContainer]:
    """Returns the global batch's mean loss per token, and its gradient. Call it inside `jax.jit`.

    With `--micro_batch_size`, each device takes that many sequences at a time. With
    `--sharding=fsdp`, the gradients are split like the parameters.
    """
    lm = cast(Workload, workload)
    targets, weights = batch["targets"], batch.get("weights")
    tokens = targets.size if weights is None else weights.sum()

    def share(part: Mapping[str, Any]) -> tuple[jax.Array, Any]:
        def loss(params: Any) -> jax.Array:
            logits, _ = workload.model_fn(params, part, None, spec.ForwardPassMode.TRAIN, rng, True)
            losses = workload.loss_fn(part["targets"], logits, part.get("weights"), label_smoothing)
            return losses["summed"] / tokens

        value, gradients = jax.value_and_grad(loss)(params)
        if lm.fsdp:
            gradients = jax.lax.with_sharding_constraint(gradients, lm.param_shardings)
        return value, gradients

    size = lm.read_micro_batch_size()
    if size is None or size * lm.device_count >= len(targets):
        return share(batch)
    whole = {"inputs": batch["inputs"], "targets": targets}
    whole["weights"] = jnp.ones(targets.shape) if weights is None else weights
    total, _ = jax.lax.scan(
        lambda total, part: (jax.tree.map(jnp.add, total, share(part)), None),
        init=(jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)),
        xs={key: _micro_batches(rows, size, lm) for key, rows in whole.items()},
    )
    return total


def _micro_batches(rows_BT: jax.Array, size: int, lm: Workload) -> jax.Array:
    """Stacks micro-batches so that no row leaves its device. Padding rows have weight zero."""
    devices, length = lm.device_count, rows_BT.shape[1]
    by_device = rows_BT.reshape(devices, -1, length)
    by_device = jnp.pad(by_device, ((0, 0), (0, -by_device.shape[1] % size), (0, 0)))
    stacked = by_device.reshape(devices, -1, size, length).swapaxes(0, 1)
    return jax.lax.with_sharding_constraint(
        stacked.reshape(-1, devices * size, length),
        NamedSharding(lm.mesh, PartitionSpec(None, "batch")),
    )
