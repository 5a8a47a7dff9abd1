"""Plug-ins written as AlgoPerf's users write them, for a test to extend.

A plug-in that runs in the test's own process reports back through `seen`.
"""

import textwrap

seen = []

_COMMON = """
from absl import logging
from algoperf import spec

def get_batch_size(workload_name):
    if workload_name == "tiny":
        return 8
    raise ValueError(f"Unsupported workload name: {workload_name}.")

def data_selection(workload, input_queue, optimizer_state, current_param_container, model_state,
                   hyperparameters, global_step, rng):
    return next(input_queue)

def update_params(workload, current_param_container, current_params_types, model_state,
                  hyperparameters, batch, loss_type, optimizer_state, eval_results, global_step,
                  rng):
    on_step(workload, global_step)
    state, params = step(workload, optimizer_state, current_param_container, batch, rng)
    return state, params, model_state

def on_step(workload, global_step):
    pass
"""
_PYTORCH = """
import torch
from algoperf.pytorch_utils import pytorch_setup

USE_DDP, RANK, DEVICE, N_GPUS = pytorch_setup()

def init_optimizer_state(workload, model_params, model_state, hyperparameters, rng):
    rate = hyperparameters.learning_rate if hasattr(hyperparameters, "learning_rate") else 0.1
    return {"optimizer": torch.optim.SGD(model_params.parameters(), rate, momentum=0.9)}

def step(workload, state, model, batch, rng):
    model.train()
    state["optimizer"].zero_grad()
    logits, _ = workload.model_fn(
        params=model, augmented_and_preprocessed_input_batch=batch, model_state=None,
        mode=spec.ForwardPassMode.TRAIN, rng=rng, update_batch_norm=True, dropout_rate=0.1)
    losses = workload.loss_fn(label_batch=batch["targets"], logits_batch=logits,
                              mask_batch=batch.get("weights"), label_smoothing=0.0)
    (losses["summed"] / losses["n_valid_examples"]).backward()
    state["optimizer"].step()
    return state, model
"""
_JAX = """
import jax
import jax.numpy as jnp
import optax
from algoperf import jax_sharding_utils

def init_optimizer_state(workload, model_params, model_state, hyperparameters, rng):
    zeros = jax.tree.map(lambda shape: jnp.zeros(shape.shape_tuple), workload.param_shapes)
    optimizer = optax.sgd(0.1, momentum=0.9)
    return optimizer.init(zeros), optimizer.update

def train_step(workload, update, state, params, batch, rng, smoothing, dropout):
    def loss(params):
        logits, _ = workload.model_fn(
            params, batch, None, spec.ForwardPassMode.TRAIN, rng, True, dropout_rate=dropout)
        losses = workload.loss_fn(batch["targets"], logits, batch.get("weights"), smoothing)
        return losses["summed"] / losses["n_valid_examples"]
    updates, state = update(jax.grad(loss)(params), state, params)
    return state, optax.apply_updates(params, updates)

def shardings():
    return jax_sharding_utils.get_replicate_sharding(), jax_sharding_utils.get_batch_dim_sharding()

def step(workload, optimizer_state, params, batch, rng):
    (state, update), (whole, split) = optimizer_state, shardings()
    jitted = jax.jit(train_step, static_argnums=(0, 1), donate_argnums=(2, 3),
                     in_shardings=(whole, whole, split, whole, whole, whole),
                     out_shardings=(whole, whole))
    state, params = jitted(workload, update, state, params, batch, rng, 0.0, 0.1)
    return (state, update), params
"""


def write(folder, framework, extra="", name="plugin.py"):
    """Momentum SGD, followed by `extra`, which may define any function again."""
    seen.clear()
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    reports = "from plugin_kit import seen\n" if "seen" in extra else ""
    own = _PYTORCH if framework == "pytorch" else _JAX
    path.write_text(_COMMON + own + reports + textwrap.dedent(extra))
    return path
