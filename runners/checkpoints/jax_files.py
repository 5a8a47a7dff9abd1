"""One JAX process's checkpoint files, both in Flax's msgpack format.

A process saves the distinct shards that it holds, so saving needs no other host and no shared
disk. `weights.msgpack` maps each parameter's path to its shards, keyed by their start offsets.
"""

import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization, traverse_util
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from timetrial.runners.checkpoints.decoding import Decoder
from timetrial.runners.checkpoints.encoding import Arrays, Encoder, Node


def dump(params: Any, state: dict[str, Any], known: dict[str, Any]) -> dict[str, bytes]:
    weights, arrays = _Shards({}), _Shards({})
    leaves = jax.tree.leaves_with_path(params)
    layout = {_name(path): weights.put(jnp.asarray(leaf), _name(path)) for path, leaf in leaves}
    encoder = Encoder(arrays, known)
    tree = {name: encoder.encode(value, name) for name, value in state.items()}
    return {"weights.msgpack": weights.to_bytes(layout), "state.msgpack": arrays.to_bytes(tree)}


def load(
    files: dict[str, bytes], params: Any, fresh: dict[str, Any], known: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    layout, weights = _from_bytes(files["weights.msgpack"])
    params = jax.tree.map_with_path(lambda path, old: weights.get(layout[_name(path)], old), params)
    tree, arrays = _from_bytes(files["state.msgpack"])
    decoder = Decoder(arrays, known)
    return params, {name: decoder.decode(node, fresh[name], name) for name, node in tree.items()}


def read_weights(files_by_rank: list[dict[str, bytes]]) -> dict[str, Any]:
    """The whole parameter tree in fp32, put together from every process's shards."""
    whole: dict[str, np.ndarray] = {}
    for files in files_by_rank:
        layout, weights = _from_bytes(files["weights.msgpack"])
        for name, node in layout.items():
            target = whole.setdefault(name, np.full(node["shape"], np.nan, np.float32))
            for offsets, shard in weights.stored[name].items():
                starts = json.loads(offsets)
                target[tuple(map(slice, starts, np.add(starts, shard.shape)))] = shard
    return traverse_util.unflatten_dict(whole, sep="/")


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _offsets(index: Any) -> str:
    return json.dumps([part.start or 0 for part in index])


def _from_bytes(content: bytes) -> tuple[Any, "_Shards"]:
    saved = serialization.msgpack_restore(content)
    return json.loads(saved["tree"]), _Shards(saved["arrays"])


class _Shards(Arrays):
    def __init__(self, stored: dict[str, Any]) -> None:
        self.stored = stored

    def to_bytes(self, tree: Node) -> bytes:
        saved = {"tree": json.dumps(tree), "arrays": self.stored}
        return serialization.msgpack_serialize(saved, in_place=True)

    def is_array(self, value: Any) -> bool:
        return isinstance(value, jax.Array)

    def put(self, array: jax.Array, name: str | None = None) -> Node:
        node: Node = {"name": name or str(len(self.stored))}
        if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            node["key_kind"] = str(jax.random.key_impl(array))
            array = jax.random.key_data(array)
        if array.is_deleted():  # Donated to a step, and never used again.
            return node | {"deleted": True}
        shards = {_offsets(shard.index): shard.data for shard in array.addressable_shards}
        # Copies, since a view would keep the next step from reusing the buffer.
        self.stored[node["name"]] = {offsets: np.array(data) for offsets, data in shards.items()}
        node |= {"shape": array.shape, "weak_type": array.weak_type}
        if isinstance(sharding := array.sharding, NamedSharding):
            assert isinstance(sharding.mesh, Mesh)
            node["sharding"] = {
                "devices": sharding.mesh.device_ids.tolist(),
                "axes": sharding.mesh.axis_names,
                "spec": list(sharding.spec),
                "memory_kind": sharding.memory_kind,
            }
        elif array.committed:
            node["platform"] = next(iter(array.devices())).platform
        return node

    def get(self, node: Node, fresh: Any) -> Any:
        if "deleted" in node:
            return None
        shards, shape = self.stored[node["name"]], tuple(node["shape"])
        first = next(iter(shards.values()))
        # Only a Python number gives a weakly typed array.
        whole = first.item() if node["weak_type"] and not shape else first
        if "sharding" in node and whole is first:
            array = jax.make_array_from_callback(
                shape, _sharding(node["sharding"]), lambda index: shards[_offsets(index)]
            )
        elif "sharding" in node:
            array = jax.device_put(whole, _sharding(node["sharding"]))
        elif "platform" in node:
            array = jax.device_put(whole, jax.local_devices(backend=node["platform"])[0])
        else:
            array = jnp.array(whole)
        if "key_kind" in node:
            return jax.random.wrap_key_data(array, impl=node["key_kind"])
        return array

    def put_bytes(self, content: bytes) -> Node:
        name = str(len(self.stored))
        self.stored[name] = np.frombuffer(content, np.uint8)
        return name

    def get_bytes(self, node: Node) -> bytes:
        return self.stored[node].tobytes()


def _sharding(saved: Node) -> NamedSharding:
    by_id = {device.id: device for device in jax.devices()}
    mesh = Mesh(np.vectorize(by_id.get, [object])(saved["devices"]), tuple(saved["axes"]))
    spec = PartitionSpec(*(tuple(a) if isinstance(a, list) else a for a in saved["spec"]))
    return NamedSharding(mesh, spec, memory_kind=saved["memory_kind"])
