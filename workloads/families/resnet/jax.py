"""The ResNet in JAX."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from timetrial.workloads.families.resnet.config import DECAY, EPSILON, Block, ResNetConfig
from timetrial.workloads.families.vision import jax as vision
from timetrial.workloads.jax import functional, layers, losses
from timetrial.workloads.jax.adapter import JaxWorkload
from timetrial.workloads.jax.autocast import typed_like
from timetrial.workloads.jax.layers import Pass
from timetrial.workloads.jax.model import JaxModel, Params
from timetrial.workloads.model import DeviceBatch

_PIXELS = (0, 1, 2)


def _batch_norm(run: Pass, path: str, p: Params, x: jax.Array) -> jax.Array:
    if run.uses_batch_statistics:
        mean, variance, count = x.mean(_PIXELS), x.var(_PIXELS), math.prod(x.shape[:-1])
        run.move(path, mean, variance * (count / max(count - 1, 1)), DECAY)
    else:
        mean, variance = run.running(path)
    return typed_like(x, (x - mean) * (lax.rsqrt(variance + EPSILON) * p["scale"]) + p["bias"])


def _bottleneck(run: Pass, path: str, p: Params, block: Block, x: jax.Array) -> jax.Array:
    def layer(suffix: Any, x: jax.Array, stride: int = 1) -> jax.Array:
        y = layers.convolution(p[f"Conv_{suffix}"], x, stride)
        return _batch_norm(run, f"{path}/BatchNorm_{suffix}", p[f"BatchNorm_{suffix}"], y)

    y = jax.nn.relu(layer(0, x))
    y = jax.nn.relu(layer(1, y, block.stride))
    return jax.nn.relu(layer(2, y) + (layer("proj", x, block.stride) if block.projects else x))


def _resnet(config: ResNetConfig, run: Pass, params: Params, batch: DeviceBatch) -> jax.Array:
    x = layers.convolution(params["Conv_init"], batch["inputs"], stride=2)
    x = jax.nn.relu(_batch_norm(run, "BatchNorm_init", params["BatchNorm_init"], x))
    padding = ((0, 0), (1, 1), (1, 1), (0, 0))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for index, block in enumerate(config.each_block()):
        path = f"BottleneckResNetBlock_{index}"
        x = _bottleneck(run, path, params[path], block, x)
    return layers.dense(params["Dense_0"], x.mean((1, 2)))


def jax_model(config: ResNetConfig, workload: JaxWorkload) -> JaxModel:
    return JaxModel(
        parameters=config.param_spec(),
        forward=functional.forward(workload, _resnet),
        loss=losses.ready_made("cross_entropy"),
        preprocess=functools.partial(vision.preprocess, config.classes),
        # As in AlgoPerf's JAX workload, the mode has no say.
        uses_batch_statistics=lambda trains, updates: updates,
    )
