"""The Conformer in JAX.

Shapes: B batch, T frames, D width. `real_BT1` is True where a frame isn't padding.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from timetrial.workloads.conformer.shape import WINDOW
from timetrial.workloads.jax import layers
from timetrial.workloads.jax.autocast import typed_like, widened
from timetrial.workloads.jax.layers import Params, Pass
from timetrial.workloads.layout import sinusoids
from timetrial.workloads.speech import jax as speech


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


class Model(speech.Model):
    def apply(self, run: Pass, params: Params, batch: Any) -> tuple[jax.Array, jax.Array]:
        frames = speech.front_end(run, self.shape, *batch["inputs"])
        x_BTD, real_BT1 = speech.subsample(run, params["Subsample_0"], *frames)
        x_BTD = run.drop(x_BTD + sinusoids(*x_BTD.shape[1:]))
        for path in (f"ConformerBlock_{n}" for n in range(self.shape.layers)):
            p = params[path]
            x_BTD += run.drop(_feed_forward(p["FeedForwardModule_0"], x_BTD, real_BT1)) / 2
            x_BTD += run.drop(_attention(run, p["MultiHeadedSelfAttention_0"], x_BTD, real_BT1))
            x_BTD += run.drop(self._convolution(run, path, p, x_BTD, real_BT1))
            x_BTD += run.drop(_feed_forward(p["FeedForwardModule_1"], x_BTD, real_BT1)) / 2
            x_BTD = speech.layer_norm(p["LayerNorm_0"], x_BTD)
        return speech.head(params, x_BTD, real_BT1)

    def _convolution(
        self, run: Pass, path: str, p: Params, x_BTD: jax.Array, real_BT1: jax.Array
    ) -> jax.Array:
        path, p = f"{path}/ConvolutionBlock_0", p["ConvolutionBlock_0"]
        x_BTD = speech.layer_norm(p["LayerNorm_0"], x_BTD)
        gated_BTD = layers.dense(p["Dense_0"], x_BTD) * jax.nn.sigmoid(
            layers.dense(p["Dense_1"], x_BTD)
        )
        mixed_BTD = _depthwise(p["Conv_0"]["kernel"], layers.masked(gated_BTD, real_BT1))
        normed_BTD = speech.batch_norm(run, self.shape, path, p, mixed_BTD, real_BT1)
        return layers.dense(p["Dense_2"], jax.nn.silu(normed_BTD))
