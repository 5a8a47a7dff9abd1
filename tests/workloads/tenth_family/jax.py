import jax.numpy as jnp

from timetrial.workloads.jax import functional, layers, losses
from timetrial.workloads.jax.model import JaxModel


def mlp(config, run, params, batch):
    return layers.dense(params["head"], jnp.tanh(layers.dense(params["hidden"], batch["inputs"])))


def jax_model(config, workload):
    forward, loss = functional.forward(workload, mlp), losses.ready_made("cross_entropy")
    return JaxModel(parameters=config.param_spec(), forward=forward, loss=loss)
