"""`algoperf.jax_sharding_utils`."""

from timetrial.workloads import jax_devices

__all__ = ["get_batch_dim_sharding", "get_replicate_sharding", "replicate", "shard_along_batch_dim"]

get_replicate_sharding = jax_devices.replicated_sharding
get_batch_dim_sharding = jax_devices.batch_sharding
replicate = jax_devices.replicate
shard_along_batch_dim = jax_devices.shard_batch
