"""One JAX process's weights and arrays, in two files in Flax's msgpack format.

A process saves the distinct shards that it holds, so saving waits for no other host.
`weights.msgpack` maps each parameter's path to its shards, keyed by their start offsets.
"""

import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization, traverse_util
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from timetrial.runners.checkpoints import codec
from timetrial.runners.checkpoints.codec import Node
from timetrial.workloads.spec import ParameterContainer

_Shards = dict[str, np.ndarray]


def read_weights(files_by_rank: list[dict[str, bytes]]) -> dict[str, Any]:
    """The whole parameter tree in fp32, put together from every process's shards."""
    whole: dict[str, np.ndarray] = {}
    for files in files_by_rank:
        saved = serialization.msgpack_restore(files["weights.msgpack"])
        for name, node in json.loads(saved["layout"]).items():
            if name not in whole:
                whole[name] = np.full(node["shape"], np.nan, np.float32)
            for at, shard in saved["shards"][name].items():
                starts = json.loads(at)
                whole[name][tuple(map(slice, starts, np.add(starts, shard.shape)))] = shard
    return traverse_util.unflatten_dict(whole, sep="/")


class Codec(codec.Codec):
    def __init__(self) -> None:
        self._weights: dict[str, Any] = {}
        self._stored: dict[str, Any] = {}

    def is_array(self, value: Any) -> bool:
        return isinstance(value, jax.Array)

    def sample(self, array: jax.Array) -> np.ndarray:
        if isinstance(array, jax.core.Tracer) or array.is_deleted():
            return np.zeros(0, np.float32)
        if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            array = jax.random.key_data(array)
        flat = np.array(array.addressable_data(0)).ravel()
        return flat[:: 1 + flat.size // codec.SAMPLE_SIZE].real.astype(np.float32)

    def whole_digest(self, array: jax.Array, has_device_axis: bool) -> str | None:
        if len(array.sharding.device_set) == 1:
            return super().whole_digest(array, has_device_axis)
        if has_device_axis and array.shape[:1] == (jax.device_count(),):
            rows = {self.sample(shard.data).tobytes() for shard in array.addressable_shards}
            return "" if len(rows) == 1 else None
        return ""

    def held_bytes(self, arrays: list[jax.Array], params: ParameterContainer) -> int:
        weights = set(map(id, jax.tree.leaves(params)))
        own = (x for x in arrays if id(x) not in weights and not isinstance(x, jax.core.Tracer))
        return sum(x.addressable_data(0).nbytes for x in own if not x.is_deleted())

    def begin_save(self, params: ParameterContainer) -> None:
        layout, shards = {}, {}
        for path, leaf in jax.tree.leaves_with_path(params):
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            layout[name], shards[name] = _take_apart(jnp.asarray(leaf))
        self._weights = {"layout": json.dumps(layout), "shards": shards}

    def put(self, array: jax.Array) -> Node:
        if isinstance(array, jax.core.Tracer) or array.is_deleted():
            return None  # Left over from tracing, or donated to a step: it can't be read again.
        node, shards = _take_apart(array)
        return node | {"shards": self._store(shards)}

    def put_bytes(self, content: bytes) -> Node:
        return self._store(np.frombuffer(content, np.uint8))

    def end_save(self) -> dict[str, bytes]:
        trees = {"weights.msgpack": self._weights, "arrays.msgpack": self._stored}
        return {
            name: serialization.msgpack_serialize(t, in_place=True) for name, t in trees.items()
        }

    def begin_load(self, files: dict[str, bytes]) -> None:
        self._weights = serialization.msgpack_restore(files["weights.msgpack"])
        self._stored = serialization.msgpack_restore(files["arrays.msgpack"])

    def get(self, node: Node, fresh: Any) -> Any:
        return fresh if node is None else _put_together(node, self._stored[node["shards"]])

    def get_bytes(self, node: Node) -> bytes:
        return self._stored[node].tobytes()

    def end_load(self, runtime: None) -> Any:
        layout, shards = json.loads(self._weights["layout"]), self._weights["shards"]
        leaves = {name: _put_together(node, shards[name]) for name, node in layout.items()}
        return traverse_util.unflatten_dict(leaves, sep="/")

    def _store(self, value: Any) -> str:
        name = str(len(self._stored))
        self._stored[name] = value
        return name


def _take_apart(array: jax.Array) -> tuple[Node, _Shards]:
    node: Node = {}
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        node["key_kind"] = str(jax.random.key_impl(array))
        array = jax.random.key_data(array)
    node |= {"shape": array.shape, "weak_type": array.weak_type}
    if isinstance(sharding := array.sharding, NamedSharding) and array.committed:
        node["sharding"] = _describe(sharding)
    elif len(sharding.device_set) > 1:
        raise TypeError(f"{sharding} is not a NamedSharding")
    elif array.committed:
        (device,) = array.devices()
        node["device"] = [device.platform, jax.local_devices(backend=device.platform).index(device)]
        node["memory_kind"] = sharding.memory_kind
    shards = {offsets(shard.index): shard.data for shard in array.addressable_shards}
    # Copies, since a view would keep the next step from reusing the buffer.
    return node, {at: np.array(data) for at, data in shards.items()}


def _put_together(node: Node, shards: _Shards) -> jax.Array:
    array: jax.Array
    # Copies: on a CPU, JAX would use the file's read-only bytes as its buffer.
    if "sharding" in node:
        array = jax.make_array_from_callback(
            tuple(node["shape"]),
            sharding_from(node["sharding"]),
            lambda index: shards[offsets(index)].copy(),
        )
    elif "device" in node:
        platform, index = node["device"]
        place = jax.sharding.SingleDeviceSharding(
            jax.local_devices(backend=platform)[index], memory_kind=node["memory_kind"]
        )
        array = jax.device_put(next(iter(shards.values())).copy(), place)
    else:
        array = jnp.array(next(iter(shards.values())))
    if node["weak_type"]:
        same_place = array.sharding if array.committed else None
        array = jax.jit(_weakly_typed, out_shardings=same_place)(array)
    return jax.random.wrap_key_data(array, impl=node["key_kind"]) if "key_kind" in node else array


def _weakly_typed(array: jax.Array) -> jax.Array:
    """Only a Python number makes such an array, and setting its elements keeps it so."""
    return jnp.full(array.shape, np.zeros((), array.dtype).item()).at[...].set(array)


def offsets(index: Any) -> str:
    return json.dumps([part.start or 0 for part in index])


def _describe(sharding: NamedSharding) -> Node:
    mesh = sharding.mesh
    assert isinstance(mesh, Mesh)
    platform = mesh.devices.flat[0].platform
    # By position, as the devices' ids are the runtime's own business.
    positions = {device: n for n, device in enumerate(jax.devices(platform))}
    return {
        "platform": platform,
        "devices": np.vectorize(positions.get)(mesh.devices).tolist(),
        "axes": dict(zip(mesh.axis_names, (kind.name for kind in mesh.axis_types), strict=True)),
        "spec": list(sharding.spec),
        "memory_kind": sharding.memory_kind,
    }


def sharding_from(saved: Node) -> NamedSharding:
    devices = np.array(jax.devices(saved["platform"]))[np.array(saved["devices"])]
    kinds = tuple(AxisType[kind] for kind in saved["axes"].values())
    mesh = Mesh(devices, tuple(saved["axes"]), axis_types=kinds)
    spec = PartitionSpec(*(tuple(a) if isinstance(a, list) else a for a in saved["spec"]))
    return NamedSharding(mesh, spec, memory_kind=saved["memory_kind"])
