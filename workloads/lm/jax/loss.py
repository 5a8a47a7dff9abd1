"""Cross-entropy in fp32, whatever the logits' dtype."""

import jax
import jax.numpy as jnp


def token_losses(
    logits_BTV: jax.Array, targets_BT: jax.Array, label_smoothing: jax.Array | float = 0.0
) -> jax.Array:
    """Compiled, this upcasts on the fly and never holds fp32 logits."""
    logits_BTV = logits_BTV.astype(jnp.float32)
    # A masked sum fuses with the other reductions, where a gather's gradient is a full scatter.
    is_target = jnp.arange(logits_BTV.shape[-1]) == targets_BT[..., None]
    expected_BT = jnp.sum(jnp.where(is_target, logits_BTV, 0.0), axis=-1)
    if isinstance(label_smoothing, jax.Array) or label_smoothing:
        expected_BT += label_smoothing * (logits_BTV.mean(axis=-1) - expected_BT)
    return jax.nn.logsumexp(logits_BTV, axis=-1) - expected_BT
