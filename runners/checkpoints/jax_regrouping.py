"""Regroups the files of `jax_files`.

An array on a mesh of all the devices has one value, however it is split. The exception is an array
with a row for each device, as `jax.pmap` makes them.
"""

import json
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import serialization

from timetrial.runners.checkpoints import jax_files, regrouping
from timetrial.runners.checkpoints.codec import Node
from timetrial.runners.checkpoints.regrouping import Files, Move, Part, Unmovable
from timetrial.workloads.jax.adapter import JaxWorkload


class _Array(NamedTuple):
    #: The first rank's, and the sharding and shards that it gets.
    node: Node
    sharding: Node
    shards: dict[str, np.ndarray]
    has_device_axis: bool


class Regrouper(regrouping.Regrouper):
    def __init__(self, move: Move, params: Any, workload: JaxWorkload) -> None:
        self._move, self._workload = move, workload
        self._shapes = {leaf.shape for leaf in jax.tree.leaves(params)}
        self._arrays: dict[str, _Array] = {}
        #: A digest of each old shard, by its array and offsets. Several hosts may have it.
        self._seen: dict[tuple[str, str], str] = {}
        #: The first rank's.
        self._layout: dict[str, Node] = {}
        self._first_stored: dict[str, Any] | None = None

    def open(self, old_rank: int, files: Files) -> dict[str, str]:
        weights = serialization.msgpack_restore(files["weights.msgpack"])
        self._stored = serialization.msgpack_restore(files["arrays.msgpack"])
        layout = json.loads(weights["layout"])
        if self._first_stored is None:
            self._layout, self._first_stored, self._weights = (
                layout,
                self._stored,
                weights["shards"],
            )
        return {
            _of_weight(name): self._take(_of_weight(name), node, weights["shards"][name], False)
            for name, node in layout.items()
        }

    def take(self, part: Part) -> str:
        path, node, _ = part
        if node is None:
            return ""
        has_rows = "sharding" in node and node["shape"][:1] == [self._move.old.devices]
        if has_rows and not self._move.has_device_axis:
            is_split = self._move.old.devices > 1 and any(node["sharding"]["spec"][:1])
            if is_split and not part.is_in_batch and tuple(node["shape"]) not in self._shapes:
                raise Unmovable(f"{path} has a row for each device")
            has_rows = False
        return self._take(path, node, self._stored[node["shards"]], has_rows)

    def stored_bytes(self, node: Node) -> bytes:
        return self._stored[node].tobytes()

    def finish(self, files: Files) -> Files:
        stored, weights = self._first_stored or {}, self._weights
        for name in self._layout:
            if array := self._arrays.pop(_of_weight(name), None):
                array.node["sharding"], weights[name] = array.sharding, array.shards
        for path, array in self._arrays.items():
            shards = self._with_new_rows(path, array) if array.has_device_axis else array.shards
            array.node["sharding"], stored[array.node["shards"]] = array.sharding, shards
        trees = {
            "weights.msgpack": {"layout": json.dumps(self._layout), "shards": weights},
            "arrays.msgpack": stored,
        }
        return files | {
            name: serialization.msgpack_serialize(t, in_place=True) for name, t in trees.items()
        }

    def _take(
        self, path: str, node: Node, shards: dict[str, np.ndarray], has_device_axis: bool
    ) -> str:
        digests = {at: regrouping.digest(shard.tobytes()) for at, shard in shards.items()}
        if "sharding" not in node:
            platform, index = node.get("device", (None, 0))
            if index >= len(jax.local_devices(backend=platform)):
                raise Unmovable(f"{path} is kept on device {index}")
            return json.dumps([node["shape"], digests])
        if path not in self._arrays:
            dtype = next(iter(shards.values())).dtype
            self._arrays[path] = self._new_array(path, node, dtype, has_device_axis)
        for at, shard in shards.items():
            if self._seen.setdefault((path, at), digests[at]) != digests[at]:
                raise Unmovable.differing(path)
            for to, target in self._arrays[path].shards.items():
                regrouping.copy_overlap(target, json.loads(to), shard, json.loads(at))
        return json.dumps(node["shape"])

    def _new_array(self, path: str, node: Node, dtype: Any, has_device_axis: bool) -> _Array:
        """Split as before if it can be. Under FSDP, like a parameter if it has the shape of one."""
        old, shape, move = node["sharding"], tuple(node["shape"]), self._move
        if np.shape(old["devices"]) != (move.old.devices,):
            raise Unmovable(f"{path} is on a mesh that isn't one axis of all the devices")
        (axis,), spec = old["axes"], old["spec"]
        sharding = old | {"devices": list(range(move.new.devices))}
        if has_device_axis:  # Whole at first, to compare its rows.
            whole = {json.dumps([0] * len(shape)): np.empty(shape, dtype)}
            return _Array(node, sharding | {"spec": [axis]}, whole, True)
        if shape in self._shapes and self._workload.fsdp:
            spec = [name and axis for name in self._workload.sharding_of(shape).spec]
        elif any(name and size % move.new.devices for name, size in zip(spec, shape, strict=False)):
            spec = []
        sharding["spec"] = spec
        placed = jax_files.sharding_from(sharding)
        places = placed.addressable_devices_indices_map(shape).values()
        shards = {
            jax_files.offsets(at): np.empty(placed.shard_shape(shape), dtype) for at in places
        }
        return _Array(node, sharding, shards, False)

    def _with_new_rows(self, path: str, array: _Array) -> dict[str, np.ndarray]:
        """The model state holds running statistics, of which each device has its own."""
        (rows,), devices = array.shards.values(), self._move.new.devices
        is_alike = all(row.tobytes() == rows[0].tobytes() for row in rows)
        if not (is_alike or path.startswith("model_state")):
            raise Unmovable.differing(path.replace("unshared_params", "the parameter "))
        array.node["shape"] = [devices, *rows.shape[1:]]
        return {
            json.dumps([n] + [0] * (rows.ndim - 1)): rows[n % len(rows)][None]
            for n in range(devices)
        }


def _of_weight(name: str) -> str:
    return f"the parameter {name}"
