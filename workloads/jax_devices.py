"""The mesh that JAX trials run on, and the two placements that plug-ins need."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

__all__ = ["batch_sharding", "mesh", "replicate", "replicated_sharding", "shard_batch"]


def mesh() -> Mesh:
    """Returns a mesh of all devices of all hosts. Its only axis is `batch`."""
    # Not jax.make_mesh: its Explicit axes can't be mixed with the meshes that plug-ins build.
    return Mesh(np.array(jax.devices()), ("batch",))


def replicated_sharding() -> NamedSharding:
    """Returns the sharding that puts a whole copy of an array on every device."""
    return NamedSharding(mesh(), PartitionSpec())


def batch_sharding() -> NamedSharding:
    """Returns the sharding that splits an array's first axis among the devices."""
    return NamedSharding(mesh(), PartitionSpec("batch"))


def replicate(tree: Any) -> Any:
    """Copies arrays to every device.

    Args:
        tree: a pytree of arrays.

    Returns:
        A pytree of the same structure, whose arrays have `replicated_sharding()`.
    """
    return jax.device_put(tree, replicated_sharding())


def shard_batch(tree: Any) -> Any:
    """Splits arrays among the devices, along their first axis.

    Args:
        tree: a pytree of arrays. The number of devices must divide each array's first axis.

    Returns:
        A pytree of the same structure, whose arrays have `batch_sharding()`.
    """
    return jax.device_put(tree, batch_sharding())
