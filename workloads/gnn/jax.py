"""The graph network in JAX."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.ops import segment_sum

from timetrial.workloads.gnn import model as shared
from timetrial.workloads.jax import laid_out, layers
from timetrial.workloads.jax.adapter import Workload
from timetrial.workloads.jax.layers import Params, Pass


def _owners(counts: jax.Array, rows: jax.Array) -> jax.Array:
    """Each row's graph."""
    return jnp.repeat(jnp.arange(len(counts)), counts, total_repeat_length=len(rows))


class Model(shared.Model, laid_out.Model):
    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self.shares = workload.device_count

    def finish(self, batch: Any, devices: int) -> Any:
        """The devices' shares become one graph."""
        graphs = batch["inputs"]
        nodes, edges = len(graphs.nodes) // devices, len(graphs.edges) // devices
        offsets = jnp.arange(devices * edges) // edges * nodes
        joined = graphs._replace(
            senders=graphs.senders + offsets, receivers=graphs.receivers + offsets
        )
        return batch | {"inputs": joined, "weights": batch["weights"].astype(jnp.float32)}

    def apply(self, run: Pass, params: Params, batch: Any) -> jax.Array:
        numbers = itertools.count()

        def update(*parts: jax.Array) -> jax.Array:
            x = jnp.concatenate(parts, axis=1)
            for n in itertools.islice(numbers, len(self.shape.hidden_widths)):
                x = layers.layer_norm(
                    params[f"LayerNorm_{n}"], layers.dense(params[f"Dense_{n}"], x)
                )
                x = run.drop(jax.nn.relu(x))
            return x

        graphs = batch["inputs"]
        nodes = layers.dense(params["node_embedding"], graphs.nodes)
        edges = layers.dense(params["edge_embedding"], graphs.edges)
        count, ends = len(graphs.n_node), (graphs.senders, graphs.receivers)
        of_node, of_edge = _owners(graphs.n_node, nodes), _owners(graphs.n_edge, edges)
        shared = jnp.zeros((count, self.shape.outputs))
        for _ in range(self.shape.steps):
            edges = update(edges, *(nodes[end] for end in ends), shared[of_edge])
            sums = [segment_sum(edges, end, len(nodes)) for end in ends]
            nodes = update(nodes, *sums, shared[of_node])
            shared = update(
                segment_sum(nodes, of_node, count), segment_sum(edges, of_edge, count), shared
            )
        return layers.exact_dense(params[self.layout.output_path], shared)
