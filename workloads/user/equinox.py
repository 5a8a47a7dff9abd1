"""Runs a user's Equinox module as a function of its variables."""

from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from flax import traverse_util

from timetrial.common.errors import UsageError
from timetrial.workloads.jax import programs
from timetrial.workloads.losses import Outputs
from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.user.jax_network import (
    Call,
    Path,
    Variables,
    call_objective,
    mode_keywords,
    nested,
    telling_mode,
)
from timetrial.workloads.user.model import ModelFile, takes

_WITH_KERNEL = (eqx.nn.Linear, eqx.nn.Conv, eqx.nn.ConvTranspose)
_STATE = "state"


class EquinoxNetwork:
    """Optimizers get a kernel with its outputs last, and a bias as a vector, as Flax has them."""

    is_traceable = False
    dropout_type = eqx.nn.Dropout

    def __init__(self, made: Any, file: ModelFile, make: Callable[[jax.Array], Any]) -> None:
        self._file, self._make = file, make
        module, state = _with_state(made)
        arrays, self._static = eqx.partition(module, eqx.is_array)
        self._shapes, self._state_tree = jax.eval_shape(lambda: arrays), jax.tree.structure(state)
        self.layers = dict(_layers(eqx.combine(self._shapes, self._static)))
        self._paths = [
            ("params" if eqx.is_inexact_array(x) else "constants", *path)
            for path, x in programs.by_path(arrays).items()
        ]
        self._indices = {p: x for p, x in self.layers.items() if isinstance(x, eqx.nn.StateIndex)}
        self._state_paths = [
            (_STATE, *path, *name)
            for path, index in self._indices.items()
            for name in self._names(path, state.get(index))
        ]
        if self._indices and file.objective and not takes(file.objective, "state"):
            raise UsageError(
                "the model has state, so jax_objective must take `state`, and return a pair of "
                "its usual result and the new state."
            )

    def init(self, key: jax.Array) -> Variables:
        module, state = _with_state(self._make(key))
        arrays = jax.tree.leaves(eqx.filter(module, eqx.is_array))
        turned = [
            self._for_optimizers(path[1:], x) for path, x in zip(self._paths, arrays, strict=True)
        ]
        return nested([*self._paths, *self._state_paths], [*turned, *jax.tree.leaves(state)])

    def apply(
        self, variables: Variables, batch: DeviceBatch, call: Call
    ) -> tuple[Outputs, Variables]:
        flat = traverse_util.flatten_dict(variables)
        shapes, tree = jax.tree.flatten(self._shapes)
        arrays = [
            self._for_equinox(p[1:], flat[p], x.shape)
            for p, x in zip(self._paths, shapes, strict=True)
        ]
        model = eqx.combine(jax.tree.unflatten(tree, arrays), self._static)
        model = eqx.nn.inference_mode(model, not call.trains)
        if call.dropout_rate is not None:
            model = eqx.tree_at(_rates, model, replace_fn=lambda _: call.dropout_rate)
        values = self._scaled({path: flat[path] for path in self._state_paths}, 1)
        more = {"state": jax.tree.unflatten(self._state_tree, values)} if self._indices else {}
        if self._file.objective:
            with telling_mode(model, call.trains):
                returned = call_objective(self._file, model, batch, call, **more)
        else:
            returned = self._on_each_example(model, batch, call, more)
        if not self._indices:
            return returned, {}
        outputs, state = returned
        new = self._scaled(dict(zip(self._state_paths, jax.tree.leaves(state), strict=True)), -1)
        return outputs, nested(self._state_paths, new) if call.trains else {}

    def _on_each_example(
        self, model: Any, batch: DeviceBatch, call: Call, more: dict[str, Any]
    ) -> Any:
        def one(positional: Any, keywords: dict[str, Any], key: jax.Array) -> Any:
            own = {"key": key} if takes(model, "key") else {}
            return model(*positional, **mode_keywords(model, call.trains) | own | more | keywords)

        keys = jax.random.split(call.key, len(jax.tree.leaves(batch)[0]))
        each = jax.vmap(one, out_axes=(0, None) if more else 0, axis_name=self._batch_axis())
        return each(*self._file.arguments(batch), keys)

    def _batch_axis(self) -> Any:
        norms = (each for each in self.layers.values() if isinstance(each, eqx.nn.BatchNorm))
        return next((norm.axis_name for norm in norms), "batch")

    def _for_optimizers(self, path: Path, x: jax.Array) -> jax.Array:
        if not isinstance(self.layers.get(path[:-1]), _WITH_KERNEL):
            return x
        return x.transpose(*range(2, x.ndim), 1, 0) if path[-1] == "weight" else x.ravel()

    def _for_equinox(self, path: Path, x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        if isinstance(self.layers.get(path[:-1]), _WITH_KERNEL) and path[-1] == "weight":
            return x.transpose(-1, -2, *range(x.ndim - 2))
        return x.reshape(shape)

    def _names(self, path: Path, value: Any) -> list[Path]:
        """A batch norm's pair gets the names by which running statistics are known."""
        is_pair = isinstance(self.layers[path[:-1]], eqx.nn.BatchNorm) and isinstance(value, tuple)
        return [("mean",), ("var",)] if is_pair else list(programs.by_path(value))

    def _scaled(self, state: dict[Path, jax.Array], power: int) -> list[jax.Array]:
        """In its `batch` mode, a norm keeps averages that it has yet to debias. The model state has
        them debiased, so that a plug-in can put a batch's own statistics there."""

        def one(path: Path, x: jax.Array) -> jax.Array:
            if path[-2] != "batch_state_index":
                return x
            count, norm = state[*path[:-2], "batch_counter"], self.layers[path[1:-2]]
            return x * jnp.where(count > 0, 1 - norm.momentum**count, 1) ** power

        return [one(path, x) for path, x in state.items()]


def _with_state(made: Any) -> tuple[eqx.Module, eqx.nn.State]:
    return made if isinstance(made, tuple) else eqx.nn.make_with_state(lambda: made)()


def _layers(module: eqx.Module, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    yield path, module
    inner = programs.by_path(module, lambda x: x is not module and isinstance(x, eqx.Module))
    for own, part in inner.items():
        if isinstance(part, eqx.Module):
            yield from _layers(part, (*path, *own))


def _rates(model: eqx.Module) -> list[Any]:
    """Not those of attention, as in the other libraries."""
    layers = dict(_layers(model))
    return [
        layer.p
        for path, layer in layers.items()
        if isinstance(layer, eqx.nn.Dropout)
        and not isinstance(layers.get(path[:-1]), eqx.nn.MultiheadAttention)
    ]
