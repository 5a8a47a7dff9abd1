"""Which parameters Muon, SOAP and Shampoo treat as matrices, and how devices share the work."""

import collections
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from timetrial.workloads import spec

_BY_HEAD = (
    spec.ParameterType.ATTENTION_Q,
    spec.ParameterType.ATTENTION_K,
    spec.ParameterType.ATTENTION_V,
)


def _type_of(workload: spec.Workload, path: jax.tree_util.KeyPath) -> spec.ParameterType:
    kind: Any = workload.model_params_types
    for part in path:
        kind = kind[part.key]
    return kind


def as_matrix(workload: spec.Workload, path: jax.tree_util.KeyPath, p: jax.Array) -> Any:
    """Which of its axes are a matrix's inputs and outputs, or None if it is AdamW's."""
    kind, name = _type_of(workload, path), jax.tree_util.keystr(path, simple=True, separator="/")
    is_edge = kind == spec.ParameterType.EMBEDDING or workload.is_output_params(name)
    if is_edge or p.ndim < 2 or not 1 < p.shape[-1] < p.size:
        return None
    # A q, k or v kernel is one matrix, from the width to all of its heads.
    inputs = 1 if kind in _BY_HEAD else p.ndim - 1
    return optax.contrib.MuonDimensionNumbers(tuple(range(inputs)), tuple(range(inputs, p.ndim)))


def labels(
    workload: spec.Workload, label: str, takes_biases: bool = False
) -> Callable[[optax.Params], Any]:
    """For `optax.partition`: that label for the matrices, and `adamw` for the rest.

    A bias of q, k or v has a row for each head here, and is a vector in PyTorch.
    """

    def of_leaf(path: jax.tree_util.KeyPath, p: jax.Array) -> str:
        is_taken = takes_biases or _type_of(workload, path) != spec.ParameterType.ATTENTION_BIAS
        return label if is_taken and as_matrix(workload, path, p) else "adamw"

    return lambda params: jax.tree.map_with_path(of_leaf, params)


def by_shape(workload: spec.Workload, matrices: Any) -> dict[tuple[int, int], dict[Any, jax.Array]]:
    """A tree's leaves by their shape as matrices, and then by their path."""
    found: dict[tuple[int, int], dict[Any, jax.Array]] = collections.defaultdict(dict)
    for path, leaf in jax.tree.leaves_with_path(matrices):
        rows = math.prod(leaf.shape[: len(as_matrix(workload, path, leaf).reduction_axis)])
        found[rows, leaf.size // rows][path] = leaf
    return found


def stacked(workload: spec.Workload, matrices: Any) -> list[jax.Array]:
    """A stack for each shape."""
    groups = by_shape(workload, matrices).items()
    return [jnp.stack([leaf.reshape(shape) for leaf in alike.values()]) for shape, alike in groups]


def unstacked(workload: spec.Workload, stacks: list[jax.Array], like: Any) -> Any:
    """The reverse of `stacked`."""
    found: dict[Any, jax.Array] = {}
    for alike, stack in zip(by_shape(workload, like).values(), stacks, strict=True):
        found |= dict(zip(alike, stack, strict=True))
    return jax.tree.map_with_path(lambda path, leaf: found[path].reshape(leaf.shape), like)


def sharding_of(workload: Any, shape: tuple[int, ...]) -> NamedSharding:
    """For a stack whose matrices are each placed as a weight is."""
    return NamedSharding(workload.mesh, PartitionSpec(None, *workload.sharding_of(shape[1:]).spec))


def map_shared(
    workload: Any, function: Callable[[jax.Array], jax.Array], stack: jax.Array
) -> jax.Array:
    """Each device takes its share of the stack, unless most of the exchange would be padding."""
    count, devices = len(stack), workload.device_count
    if 1 in (count, devices) or 2 * count < devices:
        return function(stack)

    def placed(x: jax.Array) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, sharding_of(workload, x.shape))

    padded = placed(jnp.pad(stack, ((0, -count % devices), (0, 0), (0, 0))))
    shares = PartitionSpec("batch")
    each = jax.shard_map(function, mesh=workload.mesh, in_specs=shares, out_specs=shares)
    return placed(each(padded))[:count]
