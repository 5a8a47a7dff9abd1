"""DLRM in JAX.

Shapes: B batch, F features, D the embeddings' width.
"""

from typing import Any

import jax
import jax.numpy as jnp

from timetrial.workloads.dlrm import model as shared
from timetrial.workloads.jax import laid_out, layers
from timetrial.workloads.jax.layers import Params, Pass


def _mlp(stack: list[Params], x: jax.Array) -> jax.Array:
    for p in stack:
        x = jax.nn.relu(layers.dense(p, x))
    return x


class Model(shared.Model, laid_out.Model):
    def apply(self, run: Pass, params: Params, batch: Any) -> jax.Array:
        shape, below = self.shape, len(self.shape.bottom)
        *stack, last = (params[f"Dense_{n}"] for n in range(below + len(shape.top)))
        dense, ids = jnp.split(batch["inputs"], [shape.dense_features], axis=1)
        bottom_BD = _mlp(stack[:below], dense)
        embedded = params["embedding_table"][ids.astype(jnp.int32) % shape.vocab_size]
        features_BFD = jnp.concatenate((bottom_BD[:, None], embedded), axis=1)
        products = jnp.einsum("bfd,bgd->bfg", features_BFD, features_BFD).reshape(len(ids), -1)
        x = _mlp(stack[below:], jnp.concatenate((bottom_BD, products[:, shape.pairs]), axis=1))
        return layers.exact_dense(last, run.drop(x))
