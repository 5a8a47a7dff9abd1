"""A user's Flax module as a member of a family."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import traverse_util
from jax.extend import core

from timetrial.common import generators, trees
from timetrial.common.errors import UsageError
from timetrial.workloads import parameter_types, spec
from timetrial.workloads.jax import adapter, autocast, dropout, losses, model
from timetrial.workloads.precision import Policy
from timetrial.workloads.user import model as shared

#: The arguments that tell a module its mode, and their values in training.
_IN_TRAINING = {"train": True, "training": True, "is_training": True, "deterministic": False}
_KEY = np.zeros(2, np.uint32)

_Path = tuple[str, ...]


def keep_type(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """In bf16 these layers give the type that they get, as PyTorch's do."""
    result = call(*args, **kwargs)
    keeps = isinstance(context.module, nn.BatchNorm | nn.InstanceNorm | nn.Dropout)
    if keeps and context.method_name == "__call__":
        return autocast.typed_like(
            args[0] if args else kwargs.get("x", kwargs.get("inputs")), result
        )
    return result


class Model(shared.Model, model.Model):
    def __init__(self, workload: adapter.Workload) -> None:
        super().__init__(workload)
        self._read_file(workload, "jax", losses)
        with self.task.explaining("jax_model()"), generators.seeded(0):
            self._module = self._make(**self._settings)
            if not isinstance(self._module, nn.Module):
                kind = type(self._module).__name__
                raise UsageError(f"jax_model() must return a flax.linen.Module, not a {kind}.")
        names = inspect.signature(self._module.__call__).parameters
        self._modes = {name: value for name, value in _IN_TRAINING.items() if name in names}
        self._batch = adapter.narrowed(workload.sample(workload.audited_rows))
        self._frozen: set[_Path] = set()
        self._describe()
        self._compiled = functools.cache(self._compile)

    def build(self, words: Any) -> spec.ModelInitState:
        key = np.random.SeedSequence([int(word) % 2**32 for word in np.ravel(words)])
        places = jax.tree.map(lambda leaf: leaf.sharding, self.workload.abstract_model())
        # Some initialisers multiply, and every mode must start from the same weights.
        with jax.default_matmul_precision("highest"), generators.seeded(0):
            return jax.jit(self._initialise, out_shardings=places)(key.generate_state(2))

    def forward(
        self, params: Any, state: Any, batch: Any, policy: Policy, rng: Any, dropout_rate: Any
    ) -> tuple[Any, Any]:
        rate = dropout_rate if self.has_dropout else None
        return self._compiled(policy)(params, state, self.arguments(batch), rng, rate)

    def is_output(self, param_key: str) -> bool:
        return param_key in self.output_names

    def _in_fp32(self, outputs: Any) -> Any:
        def cast(x: Any) -> Any:
            return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x

        return jax.tree.map(cast, outputs)

    def _compile(self, policy: Policy) -> Callable[..., Any]:
        return jax.jit(self.governed(self._apply, policy, batch_argnum=2))

    def _initialise(self, key: Any) -> spec.ModelInitState:
        positional, keywords = self.arguments(self._batch)
        keys = dict(zip(("params", "dropout"), jax.random.split(key), strict=True))
        positional, keywords = jax.tree.map(jnp.asarray, (positional, keywords))
        variables = dict(
            nn.meta.unbox(self._module.init(keys, *positional, **keywords, **self._modes))
        )
        flat = traverse_util.flatten_dict(variables.pop("params", {}))
        # What `sow` has collected is in tuples, and isn't state.
        state = {
            name: part
            for name, part in variables.items()
            if not any(isinstance(v, tuple) for v in traverse_util.flatten_dict(part).values())
        }
        if frozen := {path: flat.pop(path) for path in sorted(self._frozen)}:
            state[model.FROZEN] = traverse_util.unflatten_dict(frozen)
        return traverse_util.unflatten_dict(flat), state or None

    def _apply(self, params: Any, state: Any, arguments: Any, rng: Any, rate: Any) -> Any:
        (positional, keywords), state, trains = arguments, dict(state or {}), rng is not None
        frozen = state.pop(model.FROZEN, {})
        flat = traverse_util.flatten_dict(params) | traverse_util.flatten_dict(frozen)
        modes = {name: value == trains for name, value in self._modes.items()}
        keys = zip(("params", "dropout"), jax.random.split(rng), strict=True) if trains else ()
        with nn.intercept_methods(keep_type), dropout.at_rate(rate):
            outputs, new = self._module.apply(
                {"params": traverse_util.unflatten_dict(flat), **state},
                *positional,
                **keywords | modes,
                rngs=dict(keys),
                mutable=list(state) if trains else [],
            )
        return outputs, {**state, **new, **({model.FROZEN: frozen} if frozen else {})} or None

    def _describe(self) -> None:
        layers: dict[_Path, type] = {}

        def note(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            if context.module.scope is not None and context.method_name != "setup":
                layers.pop(context.module.path, None)  # The last one called comes last.
                layers[context.module.path] = type(context.module)
            return call(*args, **kwargs)

        with self.task.explaining(self.calling(self._batch)), nn.intercept_methods(note):
            params, state = jax.eval_shape(lambda key: self._initialise(key), _KEY)
        flat = traverse_util.flatten_dict(params)
        with self.task.explaining("jax_model()"):
            shared.check_weights(
                {"/".join(path): str(p.dtype) for path, p in flat.items()}, len(flat)
            )
            self._frozen = self._without_gradient(params, state)
            shared.check_weights({}, len(flat) - len(self._frozen))
        if self._frozen:  # An optimizer that saw them would still decay them.
            params, state = jax.eval_shape(lambda key: self._initialise(key), _KEY)
            flat = traverse_util.flatten_dict(params)

        def kind(path: Any, _: Any) -> spec.ParameterType:
            owners = [layers.get(path[:depth], nn.Module) for depth in range(len(path))]
            return parameter_types.in_layer(owners, ".".join(path))

        self.state_shapes, self.param_types = (
            state,
            dict(traverse_util.path_aware_map(kind, params)),
        )
        self.param_shapes = jax.tree.map(lambda leaf: spec.ShapeTuple(leaf.shape), params)
        self.width = shared.widest((leaf.shape for leaf in flat.values()), output_axis=-1)
        self.layer_types = frozenset(layers.values())
        self.has_dropout = any(issubclass(cls, nn.Dropout) for cls in self.layer_types)
        self.has_batch_statistics = any(issubclass(cls, nn.BatchNorm) for cls in self.layer_types)
        last = next((at for at in reversed(layers) if any(path[:-1] == at for path in flat)), None)
        own = [path for path in flat if path[:-1] == last]
        self.output_names = {"/".join(part) for path in own for part in (path, path[:-1]) if part}

    def _without_gradient(self, params: Any, state: Any) -> set[_Path]:
        """Those that are unused, or behind a `stop_gradient`: their gradient is a constant."""

        def loss(params: Any, state: Any, batch: Any) -> jax.Array:
            with self.task.explaining(self.calling(batch)):
                outputs, _ = self._apply(params, state, self.arguments(batch), _KEY, None)
            with self.task.explaining(f"the loss, given outputs {trees.describe(outputs)},"):
                return self.losses(outputs, batch["targets"], 0.0)[0].sum()

        program = jax.make_jaxpr(jax.grad(loss))(params, state, self._batch).jaxpr
        makers = {id(result): each for each in program.eqns for result in each.outvars}

        def is_zero(value: Any) -> bool:
            sources = makers[id(value)].invars if id(value) in makers else [value]
            return bool(sources) and all(isinstance(x, core.Literal) and not x.val for x in sources)

        paths = (tuple(key.key for key in path) for path, _ in jax.tree.leaves_with_path(params))
        return {path for path, each in zip(paths, program.outvars, strict=True) if is_zero(each)}
