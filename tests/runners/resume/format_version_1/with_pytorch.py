"""The plug-in that wrote the stored trial."""

import collections
import dataclasses
import enum
import random

import numpy as np
import torch

from timetrial.submissions.pytorch_gradients import loss_and_gradients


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
    optimizer = torch.optim.AdamW(model_params.parameters(), 0.02)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    return {"optimizer": optimizer, "scheduler": scheduler, "own": start()}


def update_params(workload, current_param_container, optimizer_state, batch, rng, **unused):
    loss_and_gradients(workload, current_param_container, batch, rng)
    optimizer_state["optimizer"].param_groups[0]["lr"] *= scale(optimizer_state["own"])
    optimizer_state["optimizer"].step()
    optimizer_state["scheduler"].step()
    return optimizer_state, current_param_container, None
