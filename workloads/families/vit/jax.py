"""The vision transformer in JAX.

Shapes: B batch, T patches, D width.
"""

import functools

import jax
import jax.numpy as jnp

from timetrial.workloads.families.vision import jax as vision
from timetrial.workloads.families.vit.config import ViTConfig
from timetrial.workloads.jax import functional, layers, losses
from timetrial.workloads.jax.adapter import JaxWorkload
from timetrial.workloads.jax.autocast import typed_like
from timetrial.workloads.jax.layers import Pass
from timetrial.workloads.jax.model import JaxModel, Params
from timetrial.workloads.model import DeviceBatch


def _attention(run: Pass, p: Params, x_BTD: jax.Array) -> jax.Array:
    q, k, v = (layers.to_heads(p[part], x_BTD) for part in ("query", "key", "value"))
    return layers.dense(p["out"], run.attend(q, k, v, dropout=True))


def _mlp(run: Pass, p: Params, x_BTD: jax.Array) -> jax.Array:
    hidden = run.unsaved(lambda x: typed_like(x, jax.nn.gelu(x)), layers.dense(p["Dense_0"], x_BTD))
    return layers.dense(p["Dense_1"], run.drop(hidden))


def _block(run: Pass, p: Params, x_BTD: jax.Array) -> jax.Array:
    normed_BTD = layers.layer_norm(p["LayerNorm_0"], x_BTD)
    x_BTD += run.drop(_attention(run, p["MultiHeadDotProductAttention_1"], normed_BTD))
    return x_BTD + run.drop(_mlp(run, p["MlpBlock_3"], layers.layer_norm(p["LayerNorm_2"], x_BTD)))


def _vit(config: ViTConfig, run: Pass, params: Params, batch: DeviceBatch) -> jax.Array:
    images, patch = batch["inputs"], config.patch
    side, encoder = config.image_size // patch, params["Transformer"]
    # The patches don't overlap, so their convolution is one matmul.
    patches = images.reshape(len(images), side, patch, side, patch * 3).swapaxes(2, 3)
    x_BTD = layers.dense(params["conv_patch_extract"], patches.reshape(len(images), side**2, -1))
    x_BTD = run.drop(x_BTD + config.positions())
    for n in range(config.layers):
        x_BTD = run.block(_block, encoder[f"encoderblock_{n}"], x_BTD)
    pooled_BD = layers.layer_norm(encoder["encoder_layernorm"], x_BTD).mean(1)
    return layers.dense(params["head"], jnp.tanh(layers.dense(params["pre_logits"], pooled_BD)))


def jax_model(config: ViTConfig, workload: JaxWorkload) -> JaxModel:
    return JaxModel(
        parameters=config.param_spec(),
        forward=functional.forward(workload, _vit, config.dropout_rate),
        loss=losses.ready_made("cross_entropy"),
        preprocess=functools.partial(vision.preprocess, config.classes),
        # It has no batch norm, but takes AlgoPerf's argument for one.
        uses_batch_statistics=lambda trains, updates: trains,
        has_dropout=True,
    )
