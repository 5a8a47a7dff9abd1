"""One way to drive the model in either framework, with NumPy going in and out."""

import dataclasses

import numpy as np

from timetrial.datasets.text.windows import as_batch
from timetrial.workloads import registry, spec
from timetrial.workloads.execution import Execution
from timetrial.workloads.families.lm.config import LmConfig
from timetrial.workloads.families.lm.workload import SOTU_LM

SMALL = LmConfig(vocab_size=251, width=32, heads=2, layers=2, mlp_width=64, context=24)
KEY = np.array([1, 2], np.uint32)


def build(framework, shape=SMALL, **execution):
    task = dataclasses.replace(SOTU_LM, config=shape)
    return registry.build(task, framework, Execution(**execution))


def reference_weights(shape, seed):
    """Unlike the initial weights, these give every tensor a say in the result."""
    for index, (name, tensor) in enumerate(shape.param_spec().tensors.items()):
        z = np.random.RandomState(seed + index).standard_normal(tensor.shape)
        if len(tensor.shape) == 2:
            z /= np.sqrt(shape.width)
        else:
            z = 1 + 0.1 * z if tensor.shape else 10 + z
        yield name, np.asarray(z, np.float32)


def tokens(shape, batch, seed):
    return np.random.RandomState(seed).randint(0, shape.vocab_size, (batch, shape.context + 1))


def batch(shape, rows, seed):
    return as_batch(tokens(shape, rows, seed))


def logits_of(workload, params, batch):
    return workload.model_fn(params, batch, None, spec.ForwardPassMode.TRAIN, KEY, True)[0]


def mean_loss(workload, logits, batch, smoothing=0.0):
    losses = workload.loss_fn(batch["targets"], logits, batch["weights"], smoothing)
    return losses["summed"] / losses["n_valid_examples"]


def as_numpy(array):
    if hasattr(array, "detach"):
        return array.detach().float().cpu().numpy()
    return np.asarray(array, np.float32)


def by_name(workload, params):
    """Parameters, or JAX gradients, under PyTorch's names and in its layout."""
    if hasattr(params, "named_parameters"):
        return {name: as_numpy(p) for name, p in params.named_parameters()}
    named = {"embed_tokens.weight": params["embed"]["embedding"]}
    for n in range(workload.task.config.layers):
        block = params[f"blocks_{n}"]
        attention, mlp = block["CausalAttn_0"], block["Mlp_0"]
        qkv = [np.asarray(attention[part]["kernel"]) for part in ("query", "key", "value")]
        named |= {
            f"layers.{n}.attn.attn_scale": attention["attn_scale"],
            f"layers.{n}.attn.w_qkv.weight": np.concatenate([k.reshape(len(k), -1).T for k in qkv]),
            f"layers.{n}.attn.w_out.weight": np.asarray(attention["attn_out_proj"]["kernel"]).T,
            f"layers.{n}.attn_norm.weight": block["RMSNorm_0"]["scale"],
            f"layers.{n}.mlp.fc1.weight": np.asarray(mlp["Dense_0"]["kernel"]).T,
            f"layers.{n}.mlp.fc2.weight": np.asarray(mlp["Dense_1"]["kernel"]).T,
            f"layers.{n}.mlp_norm.weight": block["RMSNorm_1"]["scale"],
        }
    named["out_norm.weight"] = params["out_ln"]["scale"]
    return {name: np.asarray(values) for name, values in named.items()}


def forward_and_backward(workload, params, batch):
    """The mean loss, the logits, and the gradients by name, each in its own dtype."""
    if hasattr(params, "named_parameters"):
        params.zero_grad()
        logits = logits_of(workload, params, batch)
        loss = mean_loss(workload, logits, batch)
        loss.backward()
        gradients = {name: p.grad.cpu().numpy() for name, p in params.named_parameters()}
        return loss.detach(), logits.detach(), gradients
    import jax

    def loss_and_logits(params):
        logits = logits_of(workload, params, batch)
        return mean_loss(workload, logits, batch), logits

    (loss, logits), gradients = jax.jit(jax.value_and_grad(loss_and_logits, has_aux=True))(params)
    return loss, logits, by_name(workload, gradients)


def norm(*arrays):
    return float(np.sqrt(sum(np.square(array, dtype=np.float64).sum() for array in arrays)))


def distance(these, those):
    """The relative L2 distance between two sets of tensors."""
    return norm(*(these[name] - those[name] for name in those)) / norm(*those.values())
