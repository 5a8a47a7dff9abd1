"""The loss and gradients of a batch in JAX, with support for `--micro_batch_size` and FSDP."""

import math
from collections.abc import Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from timetrial.common.errors import UsageError
from timetrial.workloads import spec
from timetrial.workloads.jax import loss_scale
from timetrial.workloads.jax.adapter import JaxWorkload

__all__ = ["gradients", "loss_and_gradients"]


def gradients(
    workload: spec.Workload,
    params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    batch: Mapping[str, spec.Tensor],
    rng: spec.RandomState,
    *,
    label_smoothing: float = 0.0,
    dropout_rate: float | None = None,
) -> tuple[jax.Array, spec.ParameterContainer, spec.ModelAuxiliaryState]:
    """Returns the global batch's mean loss, its gradients and the new model state.

    Call it inside `jax.jit`. With `--micro_batch_size`, each device takes that many examples at a
    time. With `--sharding=fsdp`, the gradients are split like the parameters. In fp16 the loss
    is scaled, and the gradients are scaled back. If they overflow, the runner undoes the step.
    """
    own, rows = cast(JaxWorkload, workload), len(jax.tree.leaves(batch["targets"])[0])
    has_state, size = own.state_shapes is not None, own.read_micro_batch_size()
    is_whole = size is None or size * own.device_count >= rows
    scale = own.loss_scale.read() if own.loss_scale else None

    def share(state: Any, part: Mapping[str, Any], key: Any) -> tuple[Any, Any]:
        """The new state, beside the part's shares of the loss, its gradient and the targets."""

        def loss(params: Any) -> tuple[jax.Array, Any]:
            train = spec.ForwardPassMode.TRAIN
            outputs, new = workload.model_fn(
                params, part, state, train, key, True, dropout_rate=dropout_rate
            )
            losses = workload.loss_fn(
                part["targets"], outputs, part.get("weights"), label_smoothing
            )
            count = losses["n_valid_examples"]
            # A part's divisor is as if every target counted, which only all parts together tell.
            most = rows * math.prod(losses["per_example"].shape[1:])
            divisor = _at_least_some(count) if is_whole else most
            value = losses["summed"] / divisor
            return value if scale is None else value * scale, (value, new, count / most)

        with own.scaling_loss():
            grads, (value, new, counted) = jax.grad(loss, has_aux=True)(params)
        if own.loss_scale:
            grads = jax.tree.map(lambda gradient: gradient / scale, grads)
            own.loss_scale.note(grads)
            value = loss_scale.without_derivative(value)  # A derivative of it would have no scale.
        if own.fsdp:
            grads = jax.lax.with_sharding_constraint(grads, own.param_shardings)
        return new, (value, grads, counted)

    state = model_state if has_state else None
    if size is None or is_whole:
        state, (value, grads, _) = share(state, batch, rng)
        return value, grads, state if has_state else model_state

    def add(carry: Any, each: Any) -> tuple[Any, None]:
        number, part = each
        key = jax.random.fold_in(rng, number) if own.is_random else rng
        state, shares = share(carry[0], part, key)
        return (state, jax.tree.map(jnp.add, carry[1], shares)), None

    parts = micro_batches(batch, rows, size, own)
    nothing = (jnp.zeros(()), jax.tree.map(jnp.zeros_like, params), jnp.zeros(()))
    numbered = (jnp.arange(len(parts["weights"])), parts)
    (state, (value, grads, counted)), _ = jax.lax.scan(add, (state, nothing), numbered)
    if batch.get("weights") is not None or own.model.loss.ignores_targets:
        value, grads = jax.tree.map(lambda x: x / _at_least_some(counted), (value, grads))
    return value, grads, state if has_state else model_state


jitted_gradients = jax.jit(
    gradients, static_argnums=0, static_argnames=("label_smoothing", "dropout_rate"), inline=True
)


def loss_and_gradients(
    workload: spec.Workload,
    params: spec.ParameterContainer,
    batch: Mapping[str, spec.Tensor],
    rng: spec.RandomState,
    label_smoothing: float = 0.0,
) -> tuple[jax.Array, spec.ParameterContainer]:
    """As `gradients`, for a model without state."""
    if (state := cast(JaxWorkload, workload).state_shapes) is not None:
        raise UsageError(
            f"this model has state ({', '.join(state)}), which loss_and_gradients would lose. Use "
            "timetrial.submissions.jax_gradients.gradients."
        )
    return gradients(workload, params, None, batch, rng, label_smoothing=label_smoothing)[:2]


def _at_least_some(count: jax.Array) -> jax.Array:
    """A batch in which nothing counts has a gradient of zero."""
    return jnp.where(count > 0, count, 1)


def micro_batches(batch: Mapping[str, Any], rows: int, size: int, workload: JaxWorkload) -> Any:
    """Stacks them so that no row leaves its device. Padding repeats a row, at a weight of zero."""
    devices = workload.device_count

    def stack(array: jax.Array, mode: str = "edge") -> jax.Array:
        by_device, rest = array.reshape(devices, -1, *array.shape[1:]), array.shape[1:]
        widths = ((0, 0), (0, -by_device.shape[1] % size), *[(0, 0)] * len(rest))
        stacked = jnp.pad(by_device, widths, mode).reshape(devices, -1, size, *rest).swapaxes(0, 1)
        return jax.lax.with_sharding_constraint(
            stacked.reshape(-1, devices * size, *rest),
            NamedSharding(workload.mesh, PartitionSpec(None, "batch")),
        )

    weights = batch.get("weights")
    ones = jnp.ones((rows, *[1] * (workload.model.weights_ndim - 1)))
    weights = ones if weights is None else jnp.asarray(weights)
    own = {key: batch[key] for key in workload.abstract_batch(devices) if key != "weights"}
    return jax.tree.map(stack, own) | {"weights": stack(weights, "constant")}
