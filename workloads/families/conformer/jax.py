"""The Conformer in JAX.

Shapes: B batch, T frames, D width. `real_BT1` is True where a frame isn't padding.
"""

import math

import jax
import jax.numpy as jnp

from timetrial.workloads.families.conformer.config import WINDOW, ConformerConfig
from timetrial.workloads.families.speech import jax as speech
from timetrial.workloads.jax import functional, layers
from timetrial.workloads.jax.adapter import JaxWorkload
from timetrial.workloads.jax.autocast import typed_like, widened
from timetrial.workloads.jax.layers import Pass
from timetrial.workloads.jax.model import JaxModel, Params
from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.param_spec import sinusoids


def _feed_forward(p: Params, x_BTD: jax.Array, real_BT1: jax.Array) -> jax.Array:
    hidden = jax.nn.silu(layers.dense(p["Dense_0"], speech.layer_norm(p["LayerNorm_0"], x_BTD)))
    return layers.masked(layers.dense(p["Dense_1"], hidden), real_BT1)


def _attention(run: Pass, p: Params, x_BTD: jax.Array, real_BT1: jax.Array) -> jax.Array:
    own, x_BTD = p["MultiHeadDotProductAttention_0"], speech.layer_norm(p["LayerNorm_0"], x_BTD)
    q, k, v = (layers.to_heads(own[part], x_BTD) for part in ("query", "key", "value"))
    q *= jax.nn.softplus(own["QueryScaler_0"]["scale"]) / math.log(2)
    return layers.dense(own["out"], run.attend(q, k, v, visible=real_BT1.mT[:, None]))


def _depthwise(kernel: jax.Array, x_BTD: jax.Array) -> jax.Array:
    """As a sum of shifts, since XLA's gradient of a grouped convolution is very slow on a CPU.
    In bf16 its operands and its result are rounded, as a convolution's are."""
    padded = widened(jnp.pad(x_BTD, ((0, 0), (WINDOW // 2,) * 2, (0, 0))))
    kernel, frames = widened(typed_like(x_BTD, kernel)), x_BTD.shape[1]
    shifts = (padded[:, n : n + frames] * kernel[n] for n in range(WINDOW))
    return typed_like(x_BTD, sum(shifts, jnp.zeros(())))


def _conformer(
    config: ConformerConfig, run: Pass, params: Params, batch: DeviceBatch
) -> tuple[jax.Array, jax.Array]:
    frames = speech.front_end(run, config, *batch["inputs"])
    x_BTD, real_BT1 = speech.subsample(run, params["Subsample_0"], *frames)
    x_BTD = run.drop(x_BTD + sinusoids(*x_BTD.shape[1:]))
    for path in (f"ConformerBlock_{n}" for n in range(config.layers)):
        p = params[path]
        x_BTD += run.drop(_feed_forward(p["FeedForwardModule_0"], x_BTD, real_BT1)) / 2
        x_BTD += run.drop(_attention(run, p["MultiHeadedSelfAttention_0"], x_BTD, real_BT1))
        x_BTD += run.drop(_convolution(config, run, path, p, x_BTD, real_BT1))
        x_BTD += run.drop(_feed_forward(p["FeedForwardModule_1"], x_BTD, real_BT1)) / 2
        x_BTD = speech.layer_norm(p["LayerNorm_0"], x_BTD)
    return speech.head(params, x_BTD, real_BT1)


def _convolution(
    config: ConformerConfig, run: Pass, path: str, p: Params, x_BTD: jax.Array, real_BT1: jax.Array
) -> jax.Array:
    path, p = f"{path}/ConvolutionBlock_0", p["ConvolutionBlock_0"]
    x_BTD = speech.layer_norm(p["LayerNorm_0"], x_BTD)
    gated_BTD = layers.dense(p["Dense_0"], x_BTD) * jax.nn.sigmoid(
        layers.dense(p["Dense_1"], x_BTD)
    )
    mixed_BTD = _depthwise(p["Conv_0"]["kernel"], layers.masked(gated_BTD, real_BT1))
    normed_BTD = speech.batch_norm(run, config, path, p, mixed_BTD, real_BT1)
    return layers.dense(p["Dense_2"], jax.nn.silu(normed_BTD))


def jax_model(config: ConformerConfig, workload: JaxWorkload) -> JaxModel:
    forward = functional.forward(workload, _conformer, config.dropout_rate)
    return speech.model(config.param_spec(), forward)
