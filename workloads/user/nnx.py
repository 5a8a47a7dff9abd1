"""Runs a user's Flax NNX module as a function of its variables."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, traverse_util

from timetrial.common import patching
from timetrial.workloads.jax import autocast, programs
from timetrial.workloads.losses import Outputs
from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.user.jax_network import (
    FLAGS,
    Call,
    Path,
    Variables,
    call_objective,
    drop,
    mode_keywords,
    nested,
    telling_mode,
)
from timetrial.workloads.user.model import ModelFile, takes

_NOT_RANDOM = nnx.Not(nnx.RngState)


class NnxNetwork:
    """The module's random streams start from each call's key, and so are no part of its state."""

    is_traceable = False
    dropout_type = nnx.Dropout

    def __init__(
        self, module: nnx.Module, file: ModelFile, make: Callable[[jax.Array], Any]
    ) -> None:
        self._file, self._make = file, make
        parts: Any = nnx.split(module, nnx.RngState, ...)
        self._graph, streams, state = parts
        self._streams, self._tree = jax.eval_shape(lambda: streams), jax.tree.structure(state)
        self._paths = list(_by_path(state))
        self.layers: dict[Path, Any] = {
            tuple(map(str, path)): layer
            for path, layer in nnx.iter_modules(nnx.eval_shape(lambda: nnx.clone(module)))
        }

    def init(self, key: jax.Array) -> Variables:
        return nested(self._paths, jax.tree.leaves(nnx.state(self._make(key), _NOT_RANDOM)))

    def apply(
        self, variables: Variables, batch: DeviceBatch, call: Call
    ) -> tuple[Outputs, Variables]:
        flat, numbers = traverse_util.flatten_dict(variables), itertools.count(2)

        def new_key() -> jax.Array:
            key = jax.random.fold_in(call.key, next(numbers))
            return key if _is_key(key) else jax.random.wrap_key_data(key)

        def restart(like: jax.ShapeDtypeStruct) -> jax.Array:
            if _is_key(like):
                return jax.random.split(new_key(), like.shape or 1).reshape(like.shape)
            return jnp.zeros(like.shape, like.dtype)

        state = jax.tree.unflatten(self._tree, [flat[path] for path in self._paths])
        model = nnx.merge(self._graph, jax.tree.map(restart, self._streams), state)
        for _, layer in nnx.iter_modules(model):
            for name in FLAGS.keys() & vars(layer).keys():
                if isinstance(getattr(layer, name), bool | None):
                    setattr(layer, name, FLAGS[name][call.trains])
        with _patched_layers(call.dropout_rate, new_key):
            if self._file.objective:
                with telling_mode(model, call.trains):
                    outputs = call_objective(self._file, model, batch, call)
            else:
                positional, keywords = self._file.arguments(batch)
                keywords |= {"rngs": nnx.Rngs(new_key())} if takes(model, "rngs") else {}
                outputs = model(*positional, **mode_keywords(model, call.trains) | keywords)
        new = _by_path(nnx.state(model, _NOT_RANDOM)) if call.trains else {}
        return outputs, traverse_util.unflatten_dict({k: new[k] for k in new if k[0] != "params"})


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _by_path(state: nnx.State) -> dict[Path, jax.Array]:
    """In the order of the state's leaves. Each path starts with Linen's name for the collection."""

    def collection(variable: Any) -> Any:
        if not isinstance(variable, nnx.Variable):
            return "constants"
        kinds = {
            nnx.Param: "params",
            nnx.BatchStat: "batch_stats",
            nnx.Intermediate: "intermediates",
        }
        name = next((kinds[k] for k in kinds if isinstance(variable, k)), type(variable).__name__)
        return jax.tree.map(lambda _: name, variable)

    names = jax.tree.map(collection, state, is_leaf=lambda x: isinstance(x, nnx.Variable))
    leaves = zip(jax.tree.leaves(names), programs.by_path(state).items(), strict=True)
    # A variable holds its array as `value`.
    return {
        (name, *(path[:-1] if path[-1] == "value" and name != "constants" else path)): x
        for name, (path, x) in leaves
    }


@contextlib.contextmanager
def _patched_layers(rate: Any, new_key: Callable[[], jax.Array]) -> Iterator[None]:
    """As Linen's interceptors: one dropout rate, which may be traced, and PyTorch's bf16 types."""

    def at_rate(
        layer: nnx.Dropout, x: jax.Array, *, deterministic: Any = None, rngs: Any = None
    ) -> jax.Array:
        if layer.deterministic if deterministic is None else deterministic:
            return x
        source = layer.rngs if rngs is None else rngs
        source = source[layer.rng_collection] if isinstance(source, nnx.Rngs) else source
        key = new_key() if source is None else source() if callable(source) else source
        return drop(x, rate, key, layer.broadcast_dims)

    def keeping_type(method: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        return lambda layer, x, *more, **named: autocast.typed_like(
            x, method(layer, x, *more, **named)
        )

    with contextlib.ExitStack() as stack:
        for kind in (nnx.BatchNorm, nnx.InstanceNorm, nnx.Dropout):
            method: Any = at_rate if kind is nnx.Dropout and rate is not None else kind.__call__
            stack.enter_context(patching.attributes(kind, __call__=keeping_type(method)))
        yield
