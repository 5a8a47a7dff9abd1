"""The U-Net in JAX."""

import jax
import jax.numpy as jnp

from timetrial.workloads.families.unet import metrics
from timetrial.workloads.families.unet.config import EPSILON, SLOPE, UNetConfig
from timetrial.workloads.jax import functional, layers
from timetrial.workloads.jax.adapter import JaxWorkload
from timetrial.workloads.jax.autocast import typed_like
from timetrial.workloads.jax.layers import Pass
from timetrial.workloads.jax.model import JaxModel, Params
from timetrial.workloads.model import DeviceBatch


def _activation(x: jax.Array) -> jax.Array:
    return jax.nn.leaky_relu(typed_like(x, layers.standardise(x, (1, 2), EPSILON)), SLOPE)


def _block(run: Pass, p: Params, x: jax.Array) -> jax.Array:
    for name in ("Conv_0", "Conv_1"):
        x = _activation(layers.convolution(p[name], x))
        x = run.drop(x, shape=(len(x), 1, 1, x.shape[-1]))
    return x


def _pool(x: jax.Array) -> jax.Array:
    rows, down, across = len(x), x.shape[1] // 2, x.shape[2] // 2
    windows = x[:, : 2 * down, : 2 * across].reshape(rows, down, 2, across, 2, -1)
    return typed_like(x, windows.mean((2, 4)))


def _upsample(p: Params, x: jax.Array, skip: jax.Array) -> jax.Array:
    """Its windows don't overlap, so the transposed convolution is one matmul."""
    (rows, down, across, channels), kernel = x.shape, p["ConvTranspose_0"]["kernel"]
    y = x @ kernel[::-1, ::-1].transpose(2, 0, 1, 3).reshape(channels, -1)
    y = y.reshape(rows, down, across, 2, -1).swapaxes(2, 3).reshape(rows, 2 * down, 2 * across, -1)
    odd = ((0, 0), (0, skip.shape[1] % 2), (0, skip.shape[2] % 2), (0, 0))
    return jnp.concatenate((jnp.pad(_activation(y), odd, "reflect"), skip), axis=-1)


def _unet(config: UNetConfig, run: Pass, params: Params, batch: DeviceBatch) -> jax.Array:
    x, skips, levels = batch["inputs"][..., None], [], config.levels
    for n in range(levels):
        skips.append(run.block(_block, params[f"ConvBlock_{n}"], x))
        x = _pool(skips[-1])
    x = run.block(_block, params[f"ConvBlock_{levels}"], x)
    for n in range(levels):
        x = _upsample(params[f"TransposeConvBlock_{n}"], x, skips.pop())
        x = run.block(_block, params[f"ConvBlock_{levels + 1 + n}"], x)
    return layers.exact_dense(params["Conv_0"], x)[..., 0]


def jax_model(config: UNetConfig, workload: JaxWorkload) -> JaxModel:
    return JaxModel(
        parameters=config.param_spec(),
        forward=functional.forward(workload, _unet, config.dropout_rate),
        loss=metrics.LOSS,
        eval_outputs=metrics.eval_outputs,
        has_dropout=True,
    )
