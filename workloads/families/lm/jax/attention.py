"""RoPE, the QK-norm and causal attention.

Shapes: B batch, T time, H heads, K head size.
"""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from timetrial.workloads.families.lm.config import NORM_EPSILON, LmConfig
from timetrial.workloads.families.lm.jax.matmul import (
    accumulate_in_fp32,
    lax_precision,
    operand_dtype,
)
from timetrial.workloads.jax import kernels, rounding
from timetrial.workloads.precision import Policy

_SPLASH_MULTIPLE = 128
_QUERY_BLOCK = 256


def split_pairs(kernel_DHK: jax.Array) -> jax.Array:
    """Reorders each head's outputs from (a0, b0, a1, b1, ...) to (a0, a1, ..., b0, b1, ...).

    Done to both the query's and the key's kernel it leaves every score as it is, and RoPE then
    works on contiguous halves instead of shuffling every activation.
    """
    pairs = kernel_DHK.reshape(*kernel_DHK.shape[:-1], -1, 2)
    return pairs.swapaxes(-1, -2).reshape(kernel_DHK.shape)


def rotate_and_normalise(
    x_BTHK: jax.Array, cos: jax.Array, sin: jax.Array, scale: jax.Array | float
) -> jax.Array:
    """RoPE on `split_pairs` order, then the QK-norm, times `scale`, in fp32.

    The tables broadcast to (B, T, H, K / 2).
    """
    x_BTHK = x_BTHK.astype(jnp.float32)
    # A rotation keeps a vector's length, so both read the same input and fuse into one kernel.
    a, b = jnp.split(x_BTHK, 2, axis=-1)
    rotated = jnp.concatenate((a * cos - b * sin, b * cos + a * sin), axis=-1)
    return rotated * (scale / (vector_length(x_BTHK) + NORM_EPSILON))


def vector_length(x_BTHK: jax.Array) -> jax.Array:
    # The floor keeps the gradient finite at zero.
    return jnp.sqrt(jnp.maximum(jnp.sum(x_BTHK * x_BTHK, axis=-1, keepdims=True), 1e-30))


def attend(
    q_BTHK: jax.Array, k_BTHK: jax.Array, v_BTHK: jax.Array, policy: Policy, kernel: str, mesh: Mesh
) -> jax.Array:
    """Causal attention on a query that is already scaled."""
    q, k, v = (x.astype(operand_dtype(policy)) for x in (q_BTHK, k_BTHK, v_BTHK))
    kernel = kernel_at(q.shape[1], kernel)
    if kernel == "cudnn":
        cudnn = functools.partial(
            jax.nn.dot_product_attention, scale=1.0, is_causal=True, implementation="cudnn"
        )
        return kernels.on_each_device(cudnn, len(q), mesh)(q, k, v)
    if kernel == "splash":
        from timetrial.workloads.families.lm.jax import splash  # Pallas is slow to import.

        interpret = mesh.devices.flat[0].platform != "tpu"
        on_device = functools.partial(splash.attend, interpret)
        return kernels.on_each_device(on_device, len(q), mesh)(q, k, v)
    if kernel == "blocked":
        return _in_blocks(q, k, v, policy)
    return _with_scores(q, k, v, policy)


def _with_scores(q: jax.Array, k: jax.Array, v: jax.Array, policy: Policy) -> jax.Array:
    """By the whole score matrix. The queries are those of the last positions that have keys."""
    precision, queries, keys = lax_precision(policy), q.shape[1], k.shape[1]

    def einsum(equation: str, a: jax.Array, b: jax.Array) -> jax.Array:
        multiply = functools.partial(jnp.einsum, equation, precision=precision)
        if policy.realisation != "emulated_fp16":
            return multiply(a, b)
        return rounding.product(multiply, a.astype(jnp.float32), b.astype(jnp.float32), "fp16")

    if policy.half and policy.realisation != "emulated_fp16":
        scores_BHTT = accumulate_in_fp32(q.transpose(0, 2, 1, 3), k.transpose(0, 2, 3, 1))
    else:
        scores_BHTT = einsum("bqhk,bshk->bhqs", q, k)
    visible = jnp.tri(queries, keys, keys - queries, dtype=bool)
    weights_BHTT = jax.nn.softmax(jnp.where(visible, scores_BHTT, -jnp.inf)).astype(v.dtype)
    return einsum("bhqs,bshk->bqhk", weights_BHTT, v).astype(v.dtype)


def _in_blocks(q: jax.Array, k: jax.Array, v: jax.Array, policy: Policy) -> jax.Array:
    """The same arithmetic, for a block of queries at a time and only the keys that it can see.

    As in a fused kernel, the backward pass computes the scores again, so none are kept.
    """

    @functools.partial(jax.checkpoint, static_argnums=0)
    def block(start: int, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        end = start + _QUERY_BLOCK
        return _with_scores(q[:, start:end], k[:, :end], v[:, :end], policy)

    starts = range(0, q.shape[1], _QUERY_BLOCK)
    return jnp.concatenate([block(start, q, k, v) for start in starts], axis=1)


def kernel_at(length: int, kernel: str) -> str:
    """What runs when a plug-in gives the model sequences of another length than the context."""
    return "xla" if kernel == "splash" and length % _SPLASH_MULTIPLE else kernel


def kernel_name(config: LmConfig, policy: Policy, platform: str, has_tf32: bool) -> str:
    """The fastest kernel that serves the device, the mode and the shape."""
    if platform == "gpu":
        return "cudnn" if kernels.cudnn_serves(policy, config.head_size, has_tf32) else "blocked"
    if platform == "tpu" and policy.mode == "bf16" and config.context % _SPLASH_MULTIPLE == 0:
        return "splash"
    return "xla"
