"""The ready-made losses, for each target. A negative label marks one to leave out."""

from typing import Any

import jax
import jax.numpy as jnp
import optax


def compute(kind: str, x: jax.Array, targets: jax.Array, smoothing: Any) -> tuple[Any, Any]:
    """As `family.Model.losses`."""
    if kind == "cross_entropy":
        logs = jax.nn.log_softmax(x)
        if _are_probabilities(targets):
            expected, counted = jnp.sum(targets * logs, axis=-1), None
        else:
            labels = targets.astype(jnp.int32)
            picked = jnp.where(jnp.arange(x.shape[-1]) == labels[..., None], logs, 0).sum(-1)
            # Where PyTorch raises an error, a compiled program can only spoil the step.
            expected, counted = picked * jnp.where(labels < x.shape[-1], 1, jnp.nan), labels >= 0
        if isinstance(smoothing, jax.Array) or smoothing:
            expected += jnp.where(smoothing > 0, smoothing * (logs.mean(-1) - expected), 0)
        return -expected, counted
    targets = targets.astype(jnp.float32)
    if kind == "binary_cross_entropy":
        smoothed = targets + smoothing * (0.5 - targets)
        return optax.sigmoid_binary_cross_entropy(x, smoothed), targets >= 0
    return jnp.square(x - targets) if kind == "squared_error" else jnp.abs(x - targets), None


def marks(kind: str, x: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
    """What else is summed over a classifier's targets."""
    if kind == "binary_cross_entropy":
        return {"correct": (x > 0) == (targets > 0.5), "unknown": targets > 1}
    labels = targets.argmax(-1) if _are_probabilities(targets) else targets.astype(jnp.int32)
    return {"correct": x.argmax(-1) == labels, "unknown": labels >= x.shape[-1]}


def activation(kind: str, x: jax.Array) -> jax.Array:
    return jax.nn.softmax(x) if kind == "cross_entropy" else jax.nn.sigmoid(x)


def _are_probabilities(targets: jax.Array) -> bool:
    return jnp.issubdtype(targets.dtype, jnp.floating)
