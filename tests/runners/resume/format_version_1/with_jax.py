"""The plug-in that wrote the stored trial."""

import collections
import dataclasses
import enum
import random

import jax
import numpy as np
import optax

from timetrial.submissions.jax_gradients import loss_and_gradients


class Phase(enum.Enum):
    FAST = 1.0
    SLOW = 0.5


@dataclasses.dataclass
class Noise:
    value: np.ndarray


def get_batch_size(workload_name):
    return 8


def data_selection(workload, input_queue, *unused):
    return next(input_queue)


def start():
    return {"phase": Phase.FAST, "noise": collections.deque(maxlen=3)}


def scale(own):
    own["noise"].append(Noise(np.random.uniform(size=2) + random.random()))
    factor, own["phase"] = own["phase"].value, Phase.SLOW
    return factor * float(np.mean([noise.value for noise in own["noise"]]))


def init_optimizer_state(workload, model_params, *unused):
    optimizer = optax.adamw(optax.exponential_decay(0.02, 1, 0.9))

    @jax.jit
    def step(state, params, batch, rng, factor):
        _, gradients = loss_and_gradients(workload, params, batch, rng)
        updates, state = optimizer.update(gradients, state, params)
        return state, jax.tree.map(lambda p, update: p + factor * update, params, updates)

    return (optimizer.init(model_params), start()), step


def update_params(current_param_container, optimizer_state, batch, rng, **unused):
    (state, own), step = optimizer_state
    state, params = step(state, current_param_container, batch, rng, scale(own))
    return ((state, own), step), params, None
