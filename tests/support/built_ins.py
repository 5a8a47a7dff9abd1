"""Drives any built-in model in either framework, with NumPy going in and out."""

import json
import math

import jax
import numpy as np
from flax import traverse_util
from models import KEY, as_numpy
from trials import ROOT

from timetrial.common import trees
from timetrial.workloads import families, registry, spec
from timetrial.workloads.execution import Execution

TRAIN, EVAL = spec.ForwardPassMode.TRAIN, spec.ForwardPassMode.EVAL


def values(name):
    """What AlgoPerf's own code computes."""
    return json.loads((ROOT / f"tests/workloads/families/values/{name}.json").read_text())


def build(name, framework, model=(), **execution):
    task = families.built_in()[name].with_config(**dict(model))
    execution = Execution(**{"precision": "fp32", "eval_precision": "fp32"} | execution)
    return registry.build(task, framework, execution)


def reference_weights(workload, seed):
    """Unlike the initial weights, these give every tensor a say in the result."""
    is_speech = workload.loss_type == spec.LossType.CTC_LOSS
    for index, (name, tensor) in enumerate(workload.model.parameters.tensors.items()):
        z = np.random.RandomState(seed + index).standard_normal(tensor.shape)
        if z.ndim == 1:
            z = 0.1 * z + (tensor.type.name.endswith("SCALE") and not is_speech)
        elif name != "shared_embedding.weight":
            z /= math.sqrt(math.prod(z.shape[1:]))
        yield name, np.float32(z * (0.25 if name.endswith("bn3.weight") else 1))


def is_jax(workload):
    return hasattr(workload, "mesh")


def as_given(workload, batch):
    """On the device as it is, where `to_device` would take it for the host's form."""
    if is_jax(workload):
        return trees.apply(jax.numpy.asarray, batch)
    return trees.apply(workload._put, batch)


def mean_loss(workload, outputs, batch, smoothing=0.0):
    losses = workload.loss_fn(batch["targets"], outputs, batch.get("weights"), smoothing)
    return losses["summed"] / losses["n_valid_examples"]


def outputs_of(workload, model, batch, mode=EVAL, **options):
    def call(params, state, batch):
        return workload.model_fn(params, batch, state, mode, KEY, mode == TRAIN, **options)[0]

    return (jax.jit(call) if is_jax(workload) else call)(*model, batch)


def train_pass(workload, model, batch):
    """The outputs, the gradients by name or path, and the model with its new statistics."""

    def loss(params, state, batch):
        outputs, new = workload.model_fn(params, batch, state, TRAIN, KEY, True, dropout_rate=0.0)
        return mean_loss(workload, outputs, batch), (outputs, new)

    if is_jax(workload):
        slopes, (outputs, state) = jax.jit(jax.grad(loss, has_aux=True))(*model, batch)
        return outputs, trees.apply(as_numpy, flat(slopes)), (model[0], state)
    model[0].zero_grad()
    value, (outputs, _) = loss(*model, batch)
    value.backward()
    slopes = {name: as_numpy(p.grad) for name, p in model[0].named_parameters()}
    return trees.apply(lambda x: x.detach(), outputs), slopes, model


def flat(tree):
    return traverse_util.flatten_dict(tree, sep="/")


def in_pytorch(workload, by_path, names=None):
    """JAX's gradients under PyTorch's names and in its shapes. It traces each number."""
    layout, named = workload.model.parameters, {}
    for name in names or layout.tensors:
        shape = layout.tensors[name].shape
        places, found = (
            np.arange(1, math.prod(shape) + 1).reshape(shape),
            np.zeros(math.prod(shape) + 1),
        )
        for path, leaf in layout.leaves.items():
            if name in leaf.sources:
                moved = leaf.convert(*(places * (each == name) for each in leaf.sources))
                found[moved] = by_path[path]
        named[name] = found[1:].reshape(shape)
    return named
