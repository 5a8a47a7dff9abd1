"""What a kernel needs in any model, where the compiler can't choose or partition it."""

from collections.abc import Callable

import jax
from jax.sharding import Mesh, PartitionSpec

from timetrial.workloads.precision import Policy

_Kernel = Callable[..., jax.Array]


def cudnn_serves(policy: Policy, head_size: int, has_tf32: bool) -> bool:
    """It needs Ampere or later, as TF32 does."""
    return policy.half is not None and has_tf32 and head_size <= 128 and head_size % 8 == 0


def count_shares(batch_size: int, mesh: Mesh) -> int:
    """Into how many parts `on_each_device` splits the rows."""
    is_whole = batch_size % mesh.size or jax.sharding.get_abstract_mesh().manual_axes
    return 1 if is_whole else mesh.size


def on_each_device(kernel: _Kernel, batch_size: int, mesh: Mesh) -> _Kernel:
    """Gives each device its own rows, unless a plug-in's shard_map already has.

    The compiler can't partition splash. It can partition cuDNN's kernel, but doesn't know that the
    query, key and value must be split alike, and fails if it has chosen otherwise.
    """
    if mesh.size == 1 or jax.sharding.get_abstract_mesh().manual_axes:
        return kernel
    rows = PartitionSpec() if batch_size % mesh.size else PartitionSpec("batch")
    return jax.shard_map(kernel, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
