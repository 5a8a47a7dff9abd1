"""What both speech models have in JAX: the first layers, the norms and the loss.

Shapes: B batch, T frames, F frequencies, D width. `real_BT1` is True where a frame isn't padding.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from timetrial.workloads.families.speech import features, metrics
from timetrial.workloads.families.speech.config import (
    BATCH_NORM_EPSILON,
    SpeechConfig,
    same_padding,
)
from timetrial.workloads.jax import kernels, layers, losses
from timetrial.workloads.jax.autocast import widened
from timetrial.workloads.jax.layers import Pass
from timetrial.workloads.jax.model import Forward, JaxModel, Params
from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.param_spec import ParamSpec

_Padded = tuple[jax.Array, jax.Array]


def layer_norm(p: Params, x: jax.Array) -> jax.Array:
    """Its gain is stored as an offset from 1, as the batch norm's is."""
    return layers.layer_norm(p, x, gain_offset=1)


def batch_norm(
    run: Pass, config: SpeechConfig, path: str, p: Params, x_BTD: jax.Array, real_BT1: jax.Array
) -> jax.Array:
    """Over the real frames of the global batch. `path` and `p` are of the part that it is in."""
    path, p = f"{path}/BatchNorm_0", p["BatchNorm_0"]
    if run.uses_batch_statistics:
        mean = (x_BTD * real_BT1).sum((0, 1)) / real_BT1.sum()
        variance = (jnp.square(x_BTD - mean) * real_BT1).sum((0, 1)) / real_BT1.sum()
        run.move(path, mean, variance, config.batch_norm_decay)
    else:
        mean, variance = run.running(path)
    gain = (1 + p["scale"]) * lax.rsqrt(variance + BATCH_NORM_EPSILON)
    return ((x_BTD - mean) * gain + p["bias"]) * real_BT1


def _log_mel(audio: jax.Array) -> jax.Array:
    starts = features.HOP * jnp.arange(features.count_frames(audio.shape[1]))
    frames = audio[:, starts[:, None] + np.arange(features.WINDOW)]
    return features.log_mel(frames, features.tables(), jnp)


def front_end(run: Pass, config: SpeechConfig, x: jax.Array, paddings: jax.Array) -> _Padded:
    """Log-mel frames in fp32, which SpecAugment masks in training."""
    real_BT = paddings == 0
    if not config.features:
        # The compiler would give every device the whole batch's FFT.
        log_mel = kernels.on_each_device(_log_mel, len(x), run.mesh) if run.mesh else _log_mel
        x = log_mel(x * real_BT)
        real_BT = real_BT[:, :: features.HOP][:, : x.shape[1]]
    if run.rng is not None and (masks := config.time_mask_count + config.freq_mask_count):
        draws = jax.random.uniform(run.key(), (2, len(x), masks))
        axes = map(jnp.arange, x.shape[1:])
        x = jnp.where(features.masked(draws, config.time_mask_count, real_BT.sum(1), *axes), 0, x)
    return x, real_BT[..., None]


def _padded(x_BTFD: jax.Array) -> jax.Array:
    return jnp.pad(x_BTFD, ((0, 0), *map(same_padding, x_BTFD.shape[1:3]), (0, 0)))


def _halve(p: Params, x_BTFD: jax.Array, real_BT1: jax.Array) -> jax.Array:
    """`real_BT1` is of the result."""
    x_BTFD = layers.convolution(p, x_BTFD, 2, "VALID")
    return jax.nn.relu(layers.masked(x_BTFD, real_BT1[..., None]))


def subsample(run: Pass, p: Params, x_BTF: jax.Array, real_BT1: jax.Array) -> _Padded:
    def first(x_BTFD: jax.Array) -> jax.Array:
        """It makes the model's largest tensors, from a single channel."""
        return _padded(_halve(p["Conv2dSubsampling_0"], _padded(x_BTFD), real_BT1[:, ::2]))

    x_BTFD, second = run.unsaved(first, x_BTF[..., None]), p["Conv2dSubsampling_1"]
    if run.saves_memory:  # Both gradients then come first, and free the tensor.
        x_BTFD, second = lax.optimization_barrier((x_BTFD, second))
    x_BTFD = _halve(second, x_BTFD, real_BT1[:, ::4])
    x_BTD = layers.dense(p["Dense_0"], x_BTFD.reshape(*x_BTFD.shape[:2], -1))
    return widened(x_BTD), real_BT1[:, ::4]


def head(params: Params, x_BTD: jax.Array, real_BT1: jax.Array) -> tuple[jax.Array, jax.Array]:
    logits_BTV = layers.dense(params["Dense_0"], layer_norm(params["LayerNorm_0"], x_BTD))
    return logits_BTV, 1.0 - real_BT1[..., 0].astype(jnp.float32)


def _preprocess(batch: DeviceBatch, devices: int) -> DeviceBatch:
    def with_paddings(values: jax.Array, lengths: jax.Array) -> _Padded:
        return values, (jnp.arange(values.shape[1]) >= lengths[:, None]).astype(jnp.float32)

    return {**batch, **{key: with_paddings(*batch[key]) for key in ("inputs", "targets")}}


def _ctc(outputs: _Padded, targets: _Padded) -> jax.Array:
    # optax picks the labels' log-probabilities with a matmul, which must not be TF32.
    with jax.default_matmul_precision("highest"):
        return optax.ctc_loss(*outputs, targets[0].astype(jnp.int32), targets[1])


def model(parameters: ParamSpec, forward: Forward) -> JaxModel:
    return JaxModel(
        parameters=parameters,
        forward=forward,
        preprocess=_preprocess,
        loss=metrics.loss(_ctc, losses.ready_made("cross_entropy").activation),
        eval_outputs=metrics.eval_outputs,
        uses_batch_statistics=lambda trains, updates: trains or updates,
        has_dropout=True,
    )
