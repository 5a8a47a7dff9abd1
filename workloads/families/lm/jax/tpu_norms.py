"""The RMSNorm, and RoPE with the QK-norm, arranged for a TPU in bf16 mode.

The arithmetic is fp32, and each result is rounded to bf16 for the matmul that follows. That matmul
keeps it for the backward pass, so the gradients here start from it and the input needn't be kept.

Shapes: B batch, T time, D width, H heads, K head size.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from timetrial.workloads.families.lm.config import NORM_EPSILON
from timetrial.workloads.families.lm.jax.attention import vector_length
from timetrial.workloads.families.lm.jax.matmul import accumulate_in_fp32

_SMALLEST_SCALE = 1e-15

_Saved = tuple[jax.Array, ...]


def _away_from_zero(scale: jax.Array | float) -> jax.Array:
    """The backward passes divide by it. One this small has the effect of zero on the loss."""
    return jnp.where(jnp.abs(scale) < _SMALLEST_SCALE, _SMALLEST_SCALE, scale)


@jax.custom_vjp
def rms_norm(x_BTD: jax.Array, scale_D: jax.Array) -> jax.Array:
    return _rms_forward(x_BTD, scale_D)[0]


def _rms_forward(x_BTD: jax.Array, scale_D: jax.Array) -> tuple[jax.Array, _Saved]:
    scale_D = _away_from_zero(scale_D)
    factor = lax.rsqrt(jnp.mean(x_BTD * x_BTD, axis=-1, keepdims=True) + NORM_EPSILON)
    # Without the barrier, the compiler repeats the norm inside each matmul, from the fp32 input.
    y_BTD = lax.optimization_barrier((x_BTD * factor * scale_D).astype(jnp.bfloat16))
    return y_BTD, (y_BTD, factor, scale_D)


def _rms_backward(saved: _Saved, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    y_BTD, factor, scale_D = saved
    y_BTD, gradient = y_BTD.astype(jnp.float32), gradient.astype(jnp.float32)
    along_y = jnp.mean(y_BTD * gradient, axis=-1, keepdims=True)
    x_gradient = factor * (gradient * scale_D - y_BTD * (1 / scale_D) * along_y)
    return x_gradient, jnp.sum(y_BTD * gradient, axis=range(y_BTD.ndim - 1)) / scale_D


rms_norm.defvjp(_rms_forward, _rms_backward)


@jax.custom_vjp
def rotate_and_normalise(
    x_BTHK: jax.Array, cos: jax.Array, sin: jax.Array, scale: jax.Array | float
) -> jax.Array:
    """As `attention.rotate_and_normalise`, on a bf16 input whose pairs are interleaved."""
    return _rope_forward(x_BTHK, cos, sin, scale)[0]


def _rotate(x_BTHK: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """A TPU is slow to move values along the last axis, and fast to multiply by a matrix.

    This one holds only 0, 1 and -1, so its product with a bf16 vector is exact.
    """
    quarter_turn_KK = np.kron(np.eye(x_BTHK.shape[-1] // 2), [[0, 1], [-1, 0]])
    turned_BTHK = accumulate_in_fp32(x_BTHK, jnp.asarray(quarter_turn_KK, jnp.bfloat16), axes=1)
    cos, sin = (table.repeat(2, axis=-1) for table in (cos, sin))
    return x_BTHK.astype(jnp.float32) * cos + turned_BTHK * sin


def _rope_forward(
    x_BTHK: jax.Array, cos: jax.Array, sin: jax.Array, scale: jax.Array | float
) -> tuple[jax.Array, _Saved]:
    scale, length = _away_from_zero(scale), vector_length(x_BTHK.astype(jnp.float32))
    y_BTHK = (_rotate(x_BTHK, cos, sin) * (scale / (length + NORM_EPSILON))).astype(jnp.bfloat16)
    return y_BTHK, (y_BTHK, length, cos, sin, scale)


def _rope_backward(saved: _Saved, gradient: jax.Array) -> tuple[jax.Array, None, None, jax.Array]:
    y_BTHK, length, cos, sin, scale = saved
    y_BTHK, gradient = y_BTHK.astype(jnp.float32), gradient.astype(jnp.float32)
    along_y = jnp.sum(y_BTHK * gradient, axis=-1, keepdims=True) / scale
    rotated = gradient * (scale / (length + NORM_EPSILON)) - y_BTHK * (along_y / length)
    x_gradient = _rotate(rotated.astype(jnp.bfloat16), cos, -sin)
    return x_gradient.astype(jnp.bfloat16), None, None, along_y.sum()


rotate_and_normalise.defvjp(_rope_forward, _rope_backward)
