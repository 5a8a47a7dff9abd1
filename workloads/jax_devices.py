"""The mesh that JAX trials run on, and the two placements that plug-ins need."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

__all__ = ["batch_sharding", "mesh", "replicate", "replicated_sharding", "shard_batch"]


def mesh() -> Mesh:
    """All devices of all hosts, along the one axis `batch`."""
    # Not jax.make_mesh: its Explicit axes can't be mixed with the meshes that plug-ins build.
    return Mesh(np.array(jax.devices()), ("batch",))


def replicated_sharding() -> NamedSharding:
    """A whole copy on every device."""
    return NamedSharding(mesh(), PartitionSpec())


def batch_sharding() -> NamedSharding:
    """The first axis split among the devices."""
    return NamedSharding(mesh(), PartitionSpec("batch"))


def replicate(tree: Any) -> Any:
    """Places every leaf with `replicated_sharding`."""
    return jax.device_put(tree, replicated_sharding())


def shard_batch(tree: Any) -> Any:
    """Places every leaf with `batch_sharding`."""
    return jax.device_put(tree, batch_sharding())
