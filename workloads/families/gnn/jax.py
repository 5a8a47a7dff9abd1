"""The graph network in JAX."""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.ops import segment_sum
from jax.sharding import Mesh

from timetrial.workloads.families.gnn import metrics
from timetrial.workloads.families.gnn.config import GnnConfig
from timetrial.workloads.jax import functional, kernels, layers, losses
from timetrial.workloads.jax.adapter import JaxWorkload
from timetrial.workloads.jax.autocast import widened
from timetrial.workloads.jax.layers import Pass
from timetrial.workloads.jax.model import JaxModel, Params
from timetrial.workloads.model import DeviceBatch


class _Shares:
    """Moves rows within each device's graphs. The compiler can't know that no edge leaves those,
    and would give every device all of the nodes."""

    def __init__(self, mesh: Mesh, graphs: int) -> None:
        self._mesh, self._graphs = mesh, graphs
        self._count = kernels.count_shares(graphs, mesh)

    def within(self, places: jax.Array, rows: jax.Array) -> jax.Array:
        """Places among all `rows`, as places in their own share. One outside it gives NaN."""
        size = len(rows) // self._count
        local = places - jnp.arange(len(places)) // (len(places) // self._count) * size
        return jnp.where(local < 0, size, local)

    def owners(self, counts: jax.Array, rows: jax.Array) -> jax.Array:
        """Each row's graph."""
        size = len(rows) // self._count
        return self._each(
            lambda n: jnp.repeat(jnp.arange(len(n)), n, total_repeat_length=size), counts
        )

    def take(self, rows: jax.Array, places: jax.Array) -> jax.Array:
        return self._each(lambda rows, places: rows.at[places].get(mode="fill"), rows, places)

    def sums(self, rows: jax.Array, places: jax.Array, count: int) -> jax.Array:
        size = count // self._count
        return self._each(lambda rows, places: segment_sum(rows, places, size), rows, places)

    def _each(self, function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
        return kernels.on_each_device(function, self._graphs, self._mesh)(*arrays)


def _preprocess(batch: DeviceBatch, devices: int) -> DeviceBatch:
    """The devices' shares become one graph."""
    graphs = batch["inputs"]
    nodes, edges = len(graphs.nodes) // devices, len(graphs.edges) // devices
    offsets = jnp.arange(devices * edges) // edges * nodes
    joined = graphs._replace(senders=graphs.senders + offsets, receivers=graphs.receivers + offsets)
    return {**batch, "inputs": joined, "weights": batch["weights"].astype(jnp.float32)}


def _graph_network(config: GnnConfig, run: Pass, params: Params, batch: DeviceBatch) -> jax.Array:
    numbers = itertools.count()

    def update(*parts: jax.Array) -> jax.Array:
        x = jnp.concatenate(parts, axis=1)
        for n in itertools.islice(numbers, len(config.hidden_widths)):
            x = layers.layer_norm(params[f"LayerNorm_{n}"], layers.dense(params[f"Dense_{n}"], x))
            x = run.drop(jax.nn.relu(x))
        return x

    graphs = batch["inputs"]
    nodes = widened(layers.dense(params["node_embedding"], graphs.nodes))
    edges = widened(layers.dense(params["edge_embedding"], graphs.edges))
    count = len(graphs.n_node)
    assert run.mesh is not None
    shares = _Shares(run.mesh, count)
    ends = [shares.within(end, nodes) for end in (graphs.senders, graphs.receivers)]
    of_node, of_edge = shares.owners(graphs.n_node, nodes), shares.owners(graphs.n_edge, edges)
    shared = jnp.zeros((count, config.outputs))
    for _ in range(config.steps):
        at_ends = [shares.take(nodes, end) for end in ends]
        edges = update(edges, *at_ends, shares.take(shared, of_edge))
        sums = [shares.sums(edges, end, len(nodes)) for end in ends]
        nodes = update(nodes, *sums, shares.take(shared, of_node))
        sums = [shares.sums(nodes, of_node, count), shares.sums(edges, of_edge, count)]
        shared = update(*sums, shared)
    return layers.exact_dense(params[f"Dense_{next(numbers)}"], shared)


def jax_model(config: GnnConfig, workload: JaxWorkload) -> JaxModel:
    return JaxModel(
        parameters=config.param_spec(),
        forward=functional.forward(workload, _graph_network, config.dropout_rate),
        loss=metrics.loss(losses.ready_made("binary_cross_entropy")),
        eval_outputs=functools.partial(metrics.eval_outputs, shares=workload.device_count),
        has_dropout=True,
        preprocess=_preprocess,
    )
