"""Causal attention by the TPU's splash kernel."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.pallas.ops.tpu import splash_attention
from jax.sharding import Mesh, PartitionSpec

_LARGEST_BLOCK = 512


def attend(q_BTHK: jax.Array, k_BTHK: jax.Array, v_BTHK: jax.Array, mesh: Mesh) -> jax.Array:
    """Off a TPU the kernel is interpreted, which serves only for tests."""
    on_device = functools.partial(_attend_on_device, mesh.devices.flat[0].platform != "tpu")
    # The compiler can't partition a custom kernel, unless a plug-in's shard_map already has.
    if not jax.sharding.get_abstract_mesh().manual_axes:
        rows = PartitionSpec() if q_BTHK.shape[0] % mesh.size else PartitionSpec("batch")
        on_device = jax.shard_map(
            on_device, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False
        )
    return on_device(*(x.swapaxes(1, 2) for x in (q_BTHK, k_BTHK, v_BTHK))).swapaxes(1, 2)


def _kernel(heads: int, length: int, interpret: bool) -> Callable[..., jax.Array]:
    block = math.gcd(length, _LARGEST_BLOCK)
    sizes = splash_attention.BlockSizes(
        block_q=block,
        block_kv=block,
        block_q_dkv=block,
        block_kv_dkv=block,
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
