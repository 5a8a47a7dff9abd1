"""A user's .py workload with BatchNorm and dropout, for a test to extend."""

import textwrap

import numpy as np
from trials import ROOT

from timetrial.workloads import registry, spec
from timetrial.workloads.execution import Execution

DIGITS = ROOT / "examples" / "workloads" / "digits.py"
KEY = np.array([1, 2], np.uint32)
SETTINGS = {
    "metric": "task.Metric('accuracy', higher_is_better=True)",
    "loss": "'cross_entropy'",
    "budget_sec": 600,
    "eval_every_steps": 5,
    "step_hint": 100,
    "batch_size": 8,
}
_BASE = """
import numpy as np
from timetrial.workloads import task

DEFINITION = task.Definition({settings})
DROPOUT = 0.25

def arrays(rows, seed):
    x = np.random.default_rng(seed).normal(size=(rows, 6))
    return x, x[:, :3].argmax(1)

def split(rows, seed):
    x, y = arrays(rows, seed)
    return task.Arrays(inputs=x, targets=y)

def data(data_dir):
    return {{"train": split(96, 0), "validation": split(21, 1)}}
"""
_MODELS = {
    "pytorch": """
import torch
from torch import nn

def pytorch_model(width=8):
    layers = (nn.Linear(6, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(DROPOUT))
    return nn.Sequential(*layers, nn.Linear(width, 3))
""",
    "jax": """
import jax
import jax.numpy as jnp
from flax import linen as nn

class Net(nn.Module):
    width: int = 8

    @nn.compact
    def __call__(self, x, train):
        x = nn.tanh(nn.BatchNorm(not train, momentum=0.9)(nn.Dense(self.width)(x)))
        return nn.Dense(3)(nn.Dropout(DROPOUT, deterministic=not train)(x))

def jax_model(width=8):
    return Net(width)
""",
}


def write(folder, framework, extra="", name="tiny", **settings):
    """`extra` may define anything again. A setting is source text, and a None takes one out."""
    given = ", ".join(f"{k}={v}" for k, v in (SETTINGS | settings).items() if v is not None)
    path = folder / f"{name}.py"
    path.write_text(_BASE.format(settings=given) + _MODELS[framework] + textwrap.dedent(extra))
    return path


def build(path, framework, **execution):
    task = registry.find_task(str(path))
    data = registry.shaping_data(task, "")
    return registry.build(task, framework, Execution(**execution), data)


def outputs(workload, model, batch, mode=spec.ForwardPassMode.TRAIN, **options):
    params, state = model
    options = {"rng": KEY, "update_batch_norm": True} | options
    return workload.model_fn(params, batch, state, mode, **options)


def digits_in_pytorch(params):
    """The JAX CNN's weights or gradients, under the PyTorch one's names."""
    named = {}
    for n in range(2):
        convolution, norm = params[f"Conv_{n}"], params[f"BatchNorm_{n}"]
        named[f"{3 * n}.weight"] = convolution["kernel"].transpose(3, 2, 0, 1)
        named[f"{3 * n}.bias"] = convolution["bias"]
        named |= {f"{3 * n + 1}.weight": norm["scale"], f"{3 * n + 1}.bias": norm["bias"]}
    # One flattens the channels last, and the other first.
    kernel = params["Dense_0"]["kernel"].reshape(4, 4, -1, 10).transpose(3, 2, 0, 1)
    named |= {"8.weight": kernel.reshape(10, -1), "8.bias": params["Dense_0"]["bias"]}
    return {name: np.array(values) for name, values in named.items()}


def by_name(params):
    """Copies of a PyTorch model's parameters, or of the JAX CNN's under the same names."""
    if isinstance(params, dict):
        return digits_in_pytorch(params)
    return {name: p.detach().numpy().copy() for name, p in params.named_parameters()}
