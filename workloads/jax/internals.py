"""Every private name of JAX's that timetrial uses, each with why no public one will do."""

from typing import Any

from jax._src import distributed


def cluster_state() -> Any:
    """Its `client` is the coordinator's key-value store, on which JAX has no public handle."""
    return distributed.global_state
