"""Plain: the model in stock JAX, computed as AlgoPerf computes it. It shares no layer with ours.

It has three matmuls for q, k and v, the explicit score matrix, and a head that is not padded.
AlgoPerf has no bf16 mode, so that is the usual recipe: each matmul's operands are cast.

Shapes: B batch, T and S time, D width, H heads, K head size, V vocabulary.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax

from timetrial.workloads.families.lm import jax as lm
from timetrial.workloads.families.lm.config import NORM_EPSILON, LmConfig
from timetrial.workloads.families.lm.workload import token_loss
from timetrial.workloads.jax.adapter import JaxWorkload
from timetrial.workloads.jax.model import JaxModel, Mode, Params, State
from timetrial.workloads.model import DeviceBatch


def logits(params: Params, tokens_BT: jax.Array, config: LmConfig, mode: str) -> jax.Array:
    cos, sin = (table[:, None] for table in config.rope_tables())
    table_VD = params["embed"]["embedding"]
    x_BTD = table_VD[tokens_BT]
    for block in (params[f"blocks_{layer}"] for layer in range(config.layers)):
        normed_BTD = _rms_norm(x_BTD, block["RMSNorm_0"])
        x_BTD += _attention(block["CausalAttn_0"], normed_BTD, cos, sin, mode)
        x_BTD += _mlp(block["Mlp_0"], _rms_norm(x_BTD, block["RMSNorm_1"]), mode)
    return _einsum(mode, "btd,vd->btv", _rms_norm(x_BTD, params["out_ln"]), table_VD)


def _einsum(mode: str, subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    if mode != "bf16":
        return jnp.einsum(subscripts, a, b)
    operands = (x.astype(jnp.bfloat16) for x in (a, b))
    return jnp.einsum(subscripts, *operands, precision=jax.lax.Precision.DEFAULT)


def _rms_norm(x: jax.Array, params: Params) -> jax.Array:
    mean_square = jnp.mean(x * x, axis=-1, keepdims=True)
    return x * jax.lax.rsqrt(mean_square + NORM_EPSILON) * params["scale"]


def _attention(
    params: Params, x_BTD: jax.Array, cos: np.ndarray, sin: np.ndarray, mode: str
) -> jax.Array:
    kernels_DHK = (params[name]["kernel"] for name in ("query", "key", "value"))
    q, k, v = (_einsum(mode, "btd,dhk->bthk", x_BTD, kernel) for kernel in kernels_DHK)
    q, k = (_normalise(_rotate(x, cos, sin)) for x in (q, k))
    scores_BHTS = _einsum(mode, "bthk,bshk->bhts", q, k).astype(jnp.float32) * params["attn_scale"]
    visible = jnp.tri(x_BTD.shape[1], dtype=bool)
    weights_BHTS = jax.nn.softmax(jnp.where(visible, scores_BHTS, -jnp.inf))
    mixed_BTD = _einsum(mode, "bhts,bshk->bthk", weights_BHTS, v).reshape(x_BTD.shape)
    return _einsum(mode, "bti,io->bto", mixed_BTD, params["attn_out_proj"]["kernel"])


def _rotate(x_BTHK: jax.Array, cos: np.ndarray, sin: np.ndarray) -> jax.Array:
    pairs = x_BTHK.astype(jnp.float32).reshape(*x_BTHK.shape[:-1], -1, 2)
    a, b = pairs[..., 0], pairs[..., 1]
    return jnp.stack((a * cos - b * sin, b * cos + a * sin), axis=-1).reshape(x_BTHK.shape)


def _normalise(x: jax.Array) -> jax.Array:
    return x / (jnp.linalg.norm(x, axis=-1, keepdims=True) + NORM_EPSILON)


def _mlp(params: Params, x_BTD: jax.Array, mode: str) -> jax.Array:
    hidden = jax.nn.glu(_einsum(mode, "bti,io->bto", x_BTD, params["Dense_0"]["kernel"]))
    return _einsum(mode, "bti,io->bto", hidden, params["Dense_1"]["kernel"])


def jax_model(config: LmConfig, workload: JaxWorkload) -> JaxModel:
    def forward(
        params: Params, state: State, batch: DeviceBatch, mode: Mode
    ) -> tuple[jax.Array, None]:
        return logits(params, batch["inputs"], config, mode.policy.mode), None

    def token_losses(logits_BTV: jax.Array, targets_BT: jax.Array, smoothing: float) -> jax.Array:
        logits_BTV = logits_BTV.astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits_BTV, targets_BT)

    ours = lm.jax_model(config, workload)
    loss = token_loss(token_losses, ours.loss.activation)
    return dataclasses.replace(ours, forward=forward, loss=loss, attention_kernel="xla")
