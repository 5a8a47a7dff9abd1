"""Graphs of different sizes, joined into one padded graph for each device."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from timetrial.common import trees
from timetrial.datasets import examples, ledger
from timetrial.datasets.examples import Batch

NODE_FEATURES, EDGE_FEATURES = 9, 3
# A random batch's size is this many deviations above its mean about once in 10**9.
_DEVIATIONS = 6


class GraphsTuple(NamedTuple):
    """jraph's, field for field."""

    nodes: Any
    edges: Any
    receivers: Any
    senders: Any
    globals: Any
    n_node: Any
    n_edge: Any


class Graph(NamedTuple):
    nodes: ArrayLike
    #: Each bond's features and its two atoms, once.
    bonds: ArrayLike
    ends: ArrayLike
    #: 0, 1 or NaN.
    labels: ArrayLike


def as_arrays(graphs: Iterable[Graph]) -> dict[str, np.ndarray]:
    """What `Graphs` takes. Each bond becomes an edge in each direction."""
    parts: dict[str, list[np.ndarray]] = {"nodes": [], "edges": [], "ends": [], "labels": []}
    keys = []
    for graph in graphs:
        nodes = np.asarray(graph.nodes, np.float32).reshape(-1, NODE_FEATURES)
        bonds = np.asarray(graph.bonds, np.float32).reshape(-1, EDGE_FEATURES)
        ends = np.asarray(graph.ends, np.int32).reshape(len(bonds), 2)
        if ((ends < 0) | (ends >= len(nodes))).any():
            raise ValueError("an edge ends at a node that its graph doesn't have")
        labels = np.asarray(graph.labels, np.float32)
        if not (np.isfinite(nodes).all() and np.isfinite(bonds).all()):
            raise ValueError("a feature isn't finite")
        for label in labels[(labels != 0) & (labels != 1) & ~np.isnan(labels)][:1]:
            raise ValueError(f"a label is {label:g}, and not 0, 1 or NaN")
        keys.append(examples.key(nodes, bonds, ends, labels))
        parts["nodes"].append(nodes)
        parts["edges"].append(np.concatenate((bonds, bonds)))
        parts["ends"].append(np.concatenate((ends, ends[:, ::-1])))
        parts["labels"].append(labels[None])
    if not parts["nodes"]:
        raise ValueError("it has no graphs")
    sizes = np.array([[len(each) for each in parts[key]] for key in ("nodes", "edges")]).T
    arrays = {key: np.concatenate(each) for key, each in parts.items()} | {"sizes": sizes}
    fingerprint = np.array([examples.digest(len(sizes), arrays)])
    return arrays | {"keys": np.array(keys, np.uint64), "fingerprint": fingerprint}


class Graphs(examples.Shared):
    """A device's share of b graphs has b + 1, of which the last owns the spare nodes and edges.

    Its `senders` and `receivers` count from its own first node.
    """

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._arrays, self._sizes = arrays, arrays["sizes"]
        self._starts = self._sizes.cumsum(axis=0) - self._sizes
        self._usual_room = functools.cache(self._room_for)

    def __len__(self) -> int:
        return len(self._sizes)

    @property
    def fingerprint(self) -> str:
        return str(self._arrays["fingerprint"][0])

    @property
    def keys(self) -> np.ndarray:
        return self._arrays["keys"]

    def place(self, index: int) -> str:
        return ledger.place(self._arrays, index)

    def read_share(
        self, indices: np.ndarray, seeds: np.ndarray, rows: np.ndarray, devices: int
    ) -> Batch:
        each = len(indices) // devices
        needed = self._sizes[indices].reshape(devices, each, 2).sum(axis=1).max(axis=0)
        room = self._usual_room(each)
        while (needed > room).any():  # No graph is dropped. A rare new shape is compiled anew.
            room = room * 2
        shares = [self._padded(own, *room) for own in indices[rows].reshape(-1, each)]
        return trees.apply(lambda *arrays: np.concatenate(arrays), *shares)

    def _room_for(self, graphs: int) -> np.ndarray:
        sizes = self._sizes
        likely = graphs * sizes.mean(axis=0) + _DEVIATIONS * math.sqrt(graphs) * sizes.std(axis=0)
        room = np.minimum(likely + sizes.max(axis=0), graphs * sizes.max(axis=0))
        return 8 * (room.astype(np.int64) // 8 + 1)

    def _padded(self, chosen: np.ndarray, node_room: int, edge_room: int) -> Batch:
        sizes, arrays = self._sizes[chosen], self._arrays
        (nodes, edges), firsts = sizes.sum(axis=0), sizes.cumsum(axis=0) - sizes
        moves = self._starts[chosen] - firsts
        node_rows = np.arange(nodes) + moves[:, 0].repeat(sizes[:, 0])
        edge_rows = np.arange(edges) + moves[:, 1].repeat(sizes[:, 1])
        ends = arrays["ends"][edge_rows] + firsts[:, :1].repeat(sizes[:, 1], 0)
        ends = _filled(ends, edge_room, nodes)
        labels = _filled(arrays["labels"][chosen], len(chosen) + 1, np.nan)
        inputs = GraphsTuple(
            nodes=_filled(arrays["nodes"][node_rows], node_room + 1, 0),
            edges=_filled(arrays["edges"][edge_rows], edge_room, 0),
            receivers=ends[:, 1],
            senders=ends[:, 0],
            globals={},
            n_node=np.append(sizes[:, 0], node_room + 1 - nodes),
            n_edge=np.append(sizes[:, 1], edge_room - edges),
        )
        return {"inputs": inputs, "targets": np.float32(labels == 1), "weights": labels == labels}


def _filled(rows: np.ndarray, length: int, value: float) -> np.ndarray:
    filled = np.full((length, *rows.shape[1:]), value, rows.dtype)
    filled[: len(rows)] = rows
    return filled
