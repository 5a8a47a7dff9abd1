"""The ready-made losses, for each target. A negative label marks one to leave out."""

import functools

import jax
import jax.numpy as jnp
import optax

from timetrial.workloads import losses


def ready_made(kind: str) -> losses.Loss:
    """`kind` is a key of `losses.TYPES`."""
    compute = functools.partial(_compute, kind)
    if kind not in losses.CLASSIFYING:
        return losses.Loss(type=losses.TYPES[kind], compute=compute, activation=in_fp32)
    return losses.Loss(
        type=losses.TYPES[kind],
        compute=compute,
        activation=functools.partial(_activation, kind),
        judge=functools.partial(_judge, kind),
        smooths_labels=True,
    )


def in_fp32(outputs: losses.Outputs) -> losses.Outputs:
    return jax.tree.map(lambda x: x.astype(jnp.float32) if _is_float(x) else x, outputs)


def _compute(
    kind: str, x: jax.Array, targets: jax.Array, smoothing: jax.Array | float
) -> tuple[jax.Array, jax.Array | None]:
    x = x.astype(jnp.float32)
    if kind == "cross_entropy":
        logs = jax.nn.log_softmax(x)
        if _is_float(targets):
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


def _judge(kind: str, x: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
    if kind == "binary_cross_entropy":
        return {"correct": (x > 0) == (targets > 0.5), "unknown": targets > 1}
    labels = targets.argmax(-1) if _is_float(targets) else targets.astype(jnp.int32)
    return {"correct": x.argmax(-1) == labels, "unknown": labels >= x.shape[-1]}


def _activation(kind: str, x: jax.Array) -> jax.Array:
    x = x.astype(jnp.float32)
    return jax.nn.softmax(x) if kind == "cross_entropy" else jax.nn.sigmoid(x)


def _is_float(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)
