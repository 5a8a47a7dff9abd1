"""DeepSpeech in JAX.

Shapes: B batch, T frames, D width, S a direction's state, 2 the directions.
`real_BT1` is True where a frame isn't padding.
"""

import jax
import jax.numpy as jnp
from jax import lax

from timetrial.workloads.families.deepspeech.config import GATES, DeepSpeechConfig
from timetrial.workloads.families.speech import jax as speech
from timetrial.workloads.jax import functional, layers
from timetrial.workloads.jax.adapter import JaxWorkload
from timetrial.workloads.jax.layers import Pass
from timetrial.workloads.jax.model import JaxModel, Params
from timetrial.workloads.model import DeviceBatch

_Pair = tuple[jax.Array, jax.Array]


def _advance(gates: jax.Array, cell_2BS: jax.Array, is_real: jax.Array) -> _Pair:
    enter, keep, new, show = jnp.split(gates, len(GATES), axis=-1)
    cell_2BS = (jax.nn.sigmoid(keep) * cell_2BS + jax.nn.sigmoid(enter) * jnp.tanh(new)) * is_real
    return jax.nn.sigmoid(show) * jnp.tanh(cell_2BS), cell_2BS


def lstm(run: Pass, p: Params, x_BTD: jax.Array, real_BT1: jax.Array) -> jax.Array:
    """Both directions in one loop. The cell state is fp32 in every mode, and zero on padding."""
    cells = [p[f"LSTMSequenceEncoder_{n}"]["cell"] for n in range(2)]

    def joined(cell: Params, side: str, part: str) -> jax.Array:
        return jnp.concatenate([cell[side + gate][part] for gate in GATES], axis=-1)

    def in_step_order(forward_BTD: jax.Array, backward_BTD: jax.Array) -> jax.Array:
        return jnp.stack((forward_BTD.swapaxes(0, 1), backward_BTD.swapaxes(0, 1)[::-1]), axis=1)

    def step(state: _Pair, frame: _Pair) -> tuple[_Pair, jax.Array]:
        (hidden_2BS, cell_2BS), (given, is_real) = state, frame
        state = run.unsaved(_advance, given + hidden_2BS @ recurrent, cell_2BS, is_real)
        return state, state[0]

    recurrent = jnp.stack([joined(cell, "h", "kernel") for cell in cells])
    given = (x_BTD @ joined(cell, "i", "kernel") + joined(cell, "h", "bias") for cell in cells)
    zeros = jnp.zeros((2, len(x_BTD), x_BTD.shape[-1] // 2))
    frames = in_step_order(*given), in_step_order(real_BT1, real_BT1)
    _, hidden_T2BS = lax.scan(step, (zeros, zeros), frames)
    return jnp.concatenate((hidden_T2BS[:, 0], hidden_T2BS[::-1, 1]), axis=-1).swapaxes(0, 1)


def _deepspeech(
    config: DeepSpeechConfig, run: Pass, params: Params, batch: DeviceBatch
) -> tuple[jax.Array, jax.Array]:
    frames = speech.front_end(run, config, *batch["inputs"])
    x_BTD, real_BT1 = speech.subsample(run, params["Subsample_0"], *frames)
    x_BTD = run.drop(x_BTD)
    for path in (f"BatchRNN_{n}" for n in range(config.lstm_layers)):
        normed_BTD = speech.batch_norm(run, config, path, params[path], x_BTD, real_BT1)
        x_BTD += lstm(run, params[path]["LSTM_0"]["LSTM"], normed_BTD, real_BT1)
    for path in (f"FeedForwardModule_{n}" for n in range(config.ffn_layers)):
        normed_BTD = speech.batch_norm(run, config, path, params[path], x_BTD, real_BT1)
        hidden_BTD = jax.nn.relu(layers.dense(params[path]["Dense_0"], normed_BTD))
        x_BTD += run.drop(layers.masked(hidden_BTD, real_BT1))
    return speech.head(params, x_BTD, real_BT1)


def jax_model(config: DeepSpeechConfig, workload: JaxWorkload) -> JaxModel:
    forward = functional.forward(workload, _deepspeech, config.dropout_rate)
    return speech.model(config.param_spec(), forward)
