"""Causal attention by the TPU's splash kernel."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.pallas.ops.tpu import splash_attention

_LARGEST_BLOCK = 512


def attend(interpret: bool, *qkv_BTHK: jax.Array) -> jax.Array:
    """On one device's rows. Interpreting the kernel serves only for tests."""
    return _attend_on_device(interpret, *(x.swapaxes(1, 2) for x in qkv_BTHK)).swapaxes(1, 2)


def _kernel(heads: int, length: int, interpret: bool) -> Callable[..., jax.Array]:
    block = math.gcd(length, _LARGEST_BLOCK)
    sizes = splash_attention.BlockSizes(
        block_q=block,
        block_kv=block,
        block_q_dkv=block,
        block_kv_dkv=math.gcd(length, 2 * _LARGEST_BLOCK),
        block_kv_dkv_compute=block,
        use_fused_bwd_kernel=True,
    )
    mask = splash_attention.MultiHeadMask([splash_attention.CausalMask((length, length))] * heads)
    return splash_attention.make_splash_mha_single_device(
        mask, block_sizes=sizes, interpret=interpret
    )


# Pallas can't lower the process-wide `high` precision. The backward pass is traced outside any
# `with` block of the forward pass, so it needs a rule of its own to get the same setting.
def _forward(interpret: bool, *qkv_BHTK: jax.Array) -> tuple[jax.Array, Any]:
    _, heads, length, _ = qkv_BHTK[0].shape
    with jax.default_matmul_precision("default"):
        return jax.vjp(jax.vmap(_kernel(heads, length, interpret)), *qkv_BHTK)


def _backward(interpret: bool, pull_back: Any, gradient: jax.Array) -> tuple[jax.Array, ...]:
    with jax.default_matmul_precision("default"):
        return pull_back(gradient)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend_on_device(interpret: bool, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return _forward(interpret, q, k, v)[0]


_attend_on_device.defvjp(_forward, _backward)
