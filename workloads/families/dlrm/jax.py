"""DLRM in JAX.

Shapes: B batch, F features, D the embeddings' width.
"""

import jax
import jax.numpy as jnp

from timetrial.workloads.families.dlrm import metrics
from timetrial.workloads.families.dlrm.config import DlrmConfig
from timetrial.workloads.jax import functional, layers, losses
from timetrial.workloads.jax.adapter import JaxWorkload
from timetrial.workloads.jax.layers import Pass
from timetrial.workloads.jax.model import JaxModel, Params
from timetrial.workloads.model import DeviceBatch


def _mlp(stack: list[Params], x: jax.Array) -> jax.Array:
    for p in stack:
        x = jax.nn.relu(layers.dense(p, x))
    return x


def _dlrm(config: DlrmConfig, run: Pass, params: Params, batch: DeviceBatch) -> jax.Array:
    below = len(config.bottom)
    *stack, last = (params[f"Dense_{n}"] for n in range(below + len(config.top)))
    dense, ids = jnp.split(batch["inputs"], [config.dense_features], axis=1)
    bottom_BD = _mlp(stack[:below], dense)
    embedded = params["embedding_table"][ids.astype(jnp.int32) % config.vocab_size]
    features_BFD = jnp.concatenate((bottom_BD[:, None], embedded), axis=1)
    products = jnp.einsum("bfd,bgd->bfg", features_BFD, features_BFD).reshape(len(ids), -1)
    x = _mlp(stack[below:], jnp.concatenate((bottom_BD, products[:, config.pairs]), axis=1))
    return layers.exact_dense(last, run.drop(x))


def jax_model(config: DlrmConfig, workload: JaxWorkload) -> JaxModel:
    return JaxModel(
        parameters=config.param_spec(),
        forward=functional.forward(workload, _dlrm, config.dropout_rate),
        loss=metrics.loss(losses.ready_made("binary_cross_entropy")),
        eval_outputs=metrics.eval_outputs,
        has_dropout=True,
    )
