"""A user's Flax module as a member of a family."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import traverse_util

from timetrial.common import generators, trees
from timetrial.common.errors import UsageError
from timetrial.workloads import parameter_types, spec
from timetrial.workloads.jax import adapter, autocast, dropout, losses, model, programs
from timetrial.workloads.jax.adapter import JaxWorkload
from timetrial.workloads.jax.model import JaxModel, Mode, Params, State
from timetrial.workloads.losses import Outputs
from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.param_spec import Leaf, ParamSpec, Seed, as_words
from timetrial.workloads.user import flax_modes, structure
from timetrial.workloads.user import model as shared
from timetrial.workloads.user.model import ModelFile

#: What is sown into these is for a person to look at, unless it is named as a loss.
_FOR_LOGS = ("intermediates", "metrics")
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


def jax_model(config: dict[str, Any], workload: JaxWorkload) -> JaxModel:
    with generators.seeded(0):
        return _Tryout(ModelFile(workload, "jax", losses), workload).describe()


class _Tryout:
    """Initialises and calls the user's module, as tracing it before the trial finds best."""

    def __init__(self, file: ModelFile, workload: JaxWorkload) -> None:
        self._file, self.workload, self.task = file, workload, workload.task
        with self.task.explaining("jax_model()"):
            module = file.make(**self.task.config)
            if not isinstance(module, nn.Module):
                kind = type(module).__name__
                raise UsageError(f"jax_model() must return a flax.linen.Module, not a {kind}.")
        self._batch = adapter.narrowed(workload.sample(workload.audited_rows))
        self._frozen: set[_Path] = set()
        #: The shapes of the complex parameters. Optimizers get each as a vector of its real parts
        #: and then its imaginary ones, whose gradient needs no conjugate.
        self._complex: dict[_Path, tuple[int, ...]] = {}
        self._switches = flax_modes.find(module, file.keywords, self._abstract_variables)
        self._compiled = functools.cache(
            lambda policy: jax.jit(workload.apply_precision(self._apply, policy, batch_argnum=2))
        )
        self._warning: str | None = None

    def _build(self, seed: Seed) -> tuple[Params, State]:
        key = np.random.SeedSequence(as_words(seed)).generate_state(2)
        places = jax.tree.map(lambda leaf: leaf.sharding, self.workload.abstract_model())
        # Some initialisers multiply, and every mode must start from the same weights.
        with jax.default_matmul_precision("highest"), generators.seeded(0):
            return jax.jit(self._initialise, out_shardings=places)(key)

    def _forward(
        self, params: Params, state: State, batch: DeviceBatch, mode: Mode
    ) -> tuple[Outputs, State]:
        rate = mode.dropout_rate if self._has_dropout else None
        return self._compiled(mode.policy)(
            params, state, self._file.arguments(batch), mode.rng, rate
        )

    def _variables(self, switches: flax_modes.Switches, key: Any) -> dict[str, Any]:
        arguments = jax.tree.map(jnp.asarray, self._file.arguments(self._batch))
        keys = dict(zip(("params", "dropout"), jax.random.split(key), strict=True))
        module, positional, keywords = switches.in_mode(True, arguments)
        return dict(nn.meta.unbox(module.init(keys, *positional, **keywords)))

    def _abstract_variables(self, switches: flax_modes.Switches) -> dict[str, Any]:
        return jax.eval_shape(lambda key: self._variables(switches, key), _KEY)

    def _initialise(self, key: Any) -> spec.ModelInitState:
        variables = self._variables(self._switches, key)
        flat = traverse_util.flatten_dict(variables.pop("params", {}))
        for path, p in flat.items():
            if p.dtype == jnp.complex64:
                self._complex[path], flat[path] = p.shape, jnp.stack((p.real, p.imag)).ravel()
        # What `sow` has collected is in tuples, and isn't state.
        state = {
            name: part
            for name, part in variables.items()
            if not any(isinstance(v, tuple) for v in traverse_util.flatten_dict(part).values())
        }
        if frozen := {path: flat.pop(path) for path in sorted(self._frozen)}:
            state[model.FROZEN] = traverse_util.unflatten_dict(frozen)
        return traverse_util.unflatten_dict(flat), state or None

    def _apply(self, params: Params, state: State, arguments: Any, rng: Any, rate: Any) -> Any:
        trains, state = rng is not None, dict(state or {})
        call = self._switches.in_mode(trains, arguments)
        mutable = [name for name in state if trains and name != model.FROZEN]
        with nn.intercept_methods(keep_type), dropout.at_rate(rate):
            outputs, new = self._call(call, params, state, rng, mutable)
        return outputs, {**state, **new} or None

    def _call(self, call: Any, params: Params, state: State, rng: Any, mutable: Any) -> Any:
        (module, positional, keywords), state = call, dict(state or {})
        frozen = state.pop(model.FROZEN, {})
        flat = traverse_util.flatten_dict(params) | traverse_util.flatten_dict(frozen)
        for path, shape in self._complex.items():
            flat[path] = jax.lax.complex(*flat[path].reshape(2, *shape))
        keys = () if rng is None else zip(("params", "dropout"), jax.random.split(rng), strict=True)
        variables = {"params": traverse_util.unflatten_dict(flat), **state}
        return module.apply(variables, *positional, **keywords, rngs=dict(keys), mutable=mutable)

    def describe(self) -> JaxModel:
        layers: dict[_Path, nn.Module] = {}

        def note(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            if context.module.scope is not None and context.method_name != "setup":
                layers.pop(context.module.path, None)  # The last one called comes last.
                layers[context.module.path] = context.module
            return call(*args, **kwargs)

        with self._file.calling(self._batch), nn.intercept_methods(note):
            params, state = jax.eval_shape(lambda key: self._initialise(key), _KEY)
        flat = traverse_util.flatten_dict(params)
        with self.task.explaining("jax_model()"):
            shared.check_weights(
                {"/".join(path): str(p.dtype) for path, p in flat.items()}, len(flat)
            )
            self._try_training(params, state)
        if self._frozen:  # An optimizer that saw them would still decay them.
            params, state = jax.eval_shape(lambda key: self._initialise(key), _KEY)
            flat = traverse_util.flatten_dict(params)

        last = next((at for at in reversed(layers) if any(path[:-1] == at for path in flat)), None)
        own = [path for path in flat if path[:-1] == last]
        outputs = {"/".join(part) for path in own for part in (path, path[:-1]) if part}
        parameters = ParamSpec(shared.widest((p.shape for p in flat.values()), -1), *outputs)
        for path, p in flat.items():
            owners = [type(layers.get(path[:depth])) for depth in range(len(path))]
            kind = parameter_types.in_layer(owners, ".".join(path))
            parameters.leaves["/".join(path)] = Leaf(p.shape, kind)
        digest = structure.digest(
            {
                "/".join(path): (self._complex.get(path[1:], leaf.shape), str(leaf.dtype))
                for path, leaf in programs.by_path((params, state)).items()
            },
            {"/".join(at): structure.of_layer(each, _fields(each)) for at, each in layers.items()},
        )
        return JaxModel(
            parameters=parameters,
            forward=self._forward,
            initialise=self._build,
            state_shapes=state,
            loss=self._file.loss,
            eval_outputs=self._file.eval_outputs,
            has_dropout=self._has_dropout,
            has_other_randomness=True,
            has_other_statistics=self._moves_statistics,
            structure=digest,
            layer_types=frozenset(map(type, layers.values())),
            warning=self._warning,
        )

    def _try_training(self, params: Params, state: State) -> None:
        """Finds the frozen parameters, and refuses what would train otherwise than it says."""
        layers, given = flax_modes.Layers(), (params, state, self._batch)

        def run(params: Params, state: State, batch: DeviceBatch) -> dict[str, Any]:
            with self._file.calling(batch), nn.intercept_methods(layers):
                call = self._switches.in_mode(True, self._file.arguments(batch))
                outputs, new = self._call(call, params, state, _KEY, nn.DenyList("params"))
            with self.task.explaining(f"the loss, given outputs {trees.describe(outputs)},"):
                loss = self._file.loss.compute(outputs, batch["targets"], 0.0)[0].sum()
            return {"loss": loss, "outputs": outputs, "variables": new}

        traced, shapes = jax.make_jaxpr(run, return_shape=True)(*given)
        results = programs.by_path(shapes)
        paths, trained = list(results), programs.by_path(params).keys()

        def without_gradient(path: _Path) -> set[_Path]:
            return set(
                itertools.compress(
                    trained, programs.zero_gradients(traced, paths.index(path), len(trained))
                )
            )

        is_used = programs.is_used_for(traced.jaxpr, paths.index(("loss",)))
        for path in itertools.compress(paths, (not each for each in is_used)):
            what = self._as_extra_loss(path, results[path], state or {})
            if what and without_gradient(path) != trained:
                raise self._file.dropped_loss(what, "put it behind stop_gradient")
        self._frozen = without_gradient(("loss",))
        shared.check_weights({}, len(trained) - len(self._frozen))
        self._check_mode(layers, params, state, programs.count_draws(traced.jaxpr))
        self._moves_statistics = any(
            path[0] == "variables" and parameter_types.is_statistic(path[-1])
            for path in itertools.compress(paths, programs.is_computed(traced.jaxpr))
        )

    def _as_extra_loss(
        self, path: _Path, value: jax.ShapeDtypeStruct, state: dict[str, Any]
    ) -> str | None:
        """What to call a result of a training pass, if it looks like one."""
        if not jnp.issubdtype(value.dtype, jnp.floating):
            return None
        if path[0] == "outputs":
            name = ".".join(path[1:])
            return (
                f"the model's output {name}"
                if self._file.looks_like_a_loss(name, value.shape)
                else None
            )
        collection, *inner = (part for part in path[1:] if not part.isdigit())
        by_shape = collection not in (*state, *_FOR_LOGS)
        is_loss = self._file.looks_like_a_loss(
            ".".join((collection, *inner[-1:])), value.shape, by_shape
        )
        return f"{'/'.join(inner)} in the collection {collection!r}" if is_loss else None

    def _check_mode(
        self, layers: flax_modes.Layers, params: Params, state: State, draws: int
    ) -> None:
        has_switch = bool(self._switches.arguments or self._switches.fields)

        def is_frozen(path: _Path) -> bool:
            """A layer without parameters goes by the nearest module around it that has some."""
            inside = {each for each in programs.by_path(params) if each[: len(path)] == path}
            return inside <= self._frozen if inside else is_frozen(path[:-1])

        def signs_of_training(switches: flax_modes.Switches) -> int:
            """In an eval: how often it draws random numbers, and how much state it changes."""

            def run(params: Params, state: State, batch: DeviceBatch) -> Any:
                call = switches.in_mode(False, self._file.arguments(batch))
                return self._call(call, params, state, _KEY, list(state or ()))

            traced, (outputs, _) = jax.make_jaxpr(run, return_shape=True)(
                params, state, self._batch
            )
            return programs.count_draws(traced.jaxpr) + sum(
                programs.is_computed(traced.jaxpr)[len(jax.tree.leaves(outputs)) :]
            )

        def other_switch() -> str:
            if not layers.idle and has_switch:
                return ""
            for name, flipped in self._switches.flipped(self._file.keywords):
                with contextlib.suppress(Exception):  # As when the flag adds a layer.
                    if signs_of_training(flipped) > signs_of_training(self._switches):
                        return name
            return ""

        if idle := layers.check(is_frozen, other_switch, may_draw=has_switch or draws > 0):
            self._warning = f"the model keeps {', '.join(idle)} in eval mode in training."
        self._has_dropout = any(isinstance(each, nn.Dropout) for each in layers.training.values())


def _fields(layer: nn.Module) -> dict[str, Any]:
    return {field.name: vars(layer).get(field.name) for field in dataclasses.fields(layer)}
