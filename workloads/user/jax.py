"""Makes the model of a user's Linen, NNX or Equinox module, from what tracing shows of it."""

import concurrent.futures
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, traverse_util

from timetrial.common import generators, patching, trees
from timetrial.common.errors import UsageError
from timetrial.workloads import parameter_types
from timetrial.workloads.jax import adapter, losses, programs
from timetrial.workloads.jax.adapter import JaxWorkload
from timetrial.workloads.jax.model import FROZEN, JaxModel, Mode, Params, State
from timetrial.workloads.losses import Outputs
from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.param_spec import Leaf, ParamSpec, Seed, as_words
from timetrial.workloads.user import model as shared
from timetrial.workloads.user import structure
from timetrial.workloads.user.jax_network import Call, Network, Path, Variables, checked
from timetrial.workloads.user.linen import LinenNetwork
from timetrial.workloads.user.model import ModelFile
from timetrial.workloads.user.workload import find

#: What is sown into these is for a person to look at, unless it is named as a loss.
_FOR_LOGS = ("intermediates", "metrics")
_KEY: Any = np.zeros(2, np.uint32)


def jax_model(config: dict[str, Any], workload: JaxWorkload) -> JaxModel:
    with generators.seeded(0):
        return _Tryout(ModelFile(workload, "jax", losses), workload).describe()


class _Tryout:
    """Splits the network's variables into parameters and state, and checks how it trains."""

    def __init__(self, file: ModelFile, workload: JaxWorkload) -> None:
        self._file, self._workload, self._task = file, workload, workload.task
        self._batch = adapter.narrowed(workload.sample(workload.audited_rows))
        self._frozen: set[Path] = set()
        #: The shapes of the complex parameters. Optimizers get each as a vector of its real parts
        #: and then its imaginary ones, whose gradient needs no conjugate.
        self._complex: dict[Path, tuple[int, ...]] = {}
        self._is_seeded = bool(file.seed_arguments)
        with self._task.explaining("jax_model()"):
            self._network = self._wrap(self._make(None))
        self._compiled = functools.cache(functools.partial(workload.compile_forward, self._apply))

    def _make(self, seed: jax.Array | None) -> Any:
        """A function that takes no key makes its own, which then get the seed folded in."""
        key = jax.random.wrap_key_data(_KEY if seed is None else seed)

        def seeded(stock: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
            def make_key(*args: Any, **kwargs: Any) -> jax.Array:
                self._is_seeded = True
                own = stock(*args, **kwargs)
                return own if seed is None else jax.random.fold_in(own, seed[0])

            return make_key

        given: dict[str, Any] = dict.fromkeys(self._file.seed_arguments, key)
        if "rngs" in given:
            from flax import nnx

            given["rngs"] = nnx.Rngs(key)
        names = () if given else ("key", "PRNGKey")
        with patching.attributes(jax.random, **{n: seeded(getattr(jax.random, n)) for n in names}):
            return self._file.make(**given, **self._task.config)

    def _wrap(self, made: Any) -> Network:
        """Neither NNX nor Equinox is imported, unless the user's file has done so."""
        nnx, equinox = map(sys.modules.get, ("flax.nnx", "equinox"))
        if isinstance(made, linen.Module):
            return LinenNetwork(made, self._file, self._batch)
        if nnx and isinstance(made, nnx.Module):
            from timetrial.workloads.user.nnx import NnxNetwork

            return NnxNetwork(made, self._file, self._make)
        if equinox and isinstance(made[0] if type(made) is tuple else made, equinox.Module):
            from timetrial.workloads.user.equinox import EquinoxNetwork

            return EquinoxNetwork(made, self._file, self._make)
        raise UsageError(
            "jax_model() must return a flax.linen.Module, a flax.nnx.Module or an equinox.Module, "
            f"not a {type(made).__name__}."
        )

    def _new(self, key: jax.Array, transform: Callable[..., Any]) -> tuple[Params, State]:
        """`transform` is a `jax.jit`, or the like."""
        init = self._network.init
        if self._network.is_traceable:
            return transform(lambda key: self._split(init(key)))(key)
        return transform(self._split)(jax.device_get(init(key)))

    def _build(self, seed: Seed) -> tuple[Params, State]:
        key: Any = np.random.SeedSequence(as_words(seed)).generate_state(2)
        places = jax.tree.map(lambda leaf: leaf.sharding, self._workload.abstract_model())
        numpy_seed = 0 if self._network.is_traceable else int(key[0])
        # Some initialisers multiply, and every mode must start from the same weights.
        with jax.default_matmul_precision("highest"), generators.seeded(numpy_seed):
            return self._new(key, functools.partial(jax.jit, out_shardings=places))

    def _split(self, variables: Variables) -> tuple[Params, State]:
        state = dict(variables)
        flat = traverse_util.flatten_dict(state.pop("params", {}))
        for path, p in flat.items():
            if p.dtype == jnp.complex64:
                self._complex[path], flat[path] = p.shape, jnp.stack((p.real, p.imag)).ravel()
        if frozen := {path: flat.pop(path) for path in sorted(self._frozen)}:
            state[FROZEN] = traverse_util.unflatten_dict(frozen)
        return traverse_util.unflatten_dict(flat), state or None

    def _joined(self, params: Params, state: State) -> Variables:
        """Undoes `_split`. Weights that are stored in bf16 compute as fp32 ones would."""
        variables = dict(state or {})
        flat = traverse_util.flatten_dict(params)
        flat |= traverse_util.flatten_dict(variables.pop(FROZEN, {}))
        for path, p in flat.items():
            if path in self._complex:
                flat[path] = jax.lax.complex(*p.reshape(2, *self._complex[path]))
            elif p.dtype == jnp.bfloat16:
                flat[path] = p.astype(jnp.float32)
        return {"params": traverse_util.unflatten_dict(flat), **variables}

    def _run(
        self, params: Params, state: State, batch: DeviceBatch, call: Call
    ) -> tuple[Outputs, Variables]:
        outputs, new = self._network.apply(self._joined(params, state), batch, call)
        return checked(self._file, outputs, batch, call), new

    def _forward(
        self, params: Params, state: State, batch: DeviceBatch, mode: Mode
    ) -> tuple[Outputs, State]:
        is_one_share = (
            self._workload.device_count > 1 and jax.sharding.get_abstract_mesh().manual_axes
        )
        if is_one_share and self._file.objective and self._couples_examples:
            raise UsageError(
                "the objective couples a batch's examples, and under pmap or shard_map it would "
                "see only one device's. Call model_fn under jax.jit, or use one device."
            )
        rate = mode.dropout_rate if self._has_dropout else None
        given = self._file.own_part(batch) if self._file.objective else self._file.inputs(batch)
        arguments = (params, state, given, mode.rng, rate, mode.eval_seed)
        return self._compiled(mode.policy)(mode.tallies, *arguments)

    def _apply(
        self, params: Params, state: State, batch: DeviceBatch, rng: Any, rate: Any, seed: Any
    ) -> tuple[Outputs, State]:
        key = jax.random.key(seed) if rng is None else rng
        outputs, new = self._run(params, state, batch, Call(rng is not None, key, rate))
        if not state:
            return outputs, None
        old, new = map(traverse_util.flatten_dict, (state, new))
        return outputs, traverse_util.unflatten_dict({k: new.get(k, old[k]) for k in old})

    def describe(self) -> JaxModel:
        with self._file.calling(self._batch):
            params, state = self._new(_KEY, lambda f: functools.partial(jax.eval_shape, f))
        with self._task.explaining("jax_model()"):
            traced, paths = self._try_training(params, state)
            self._has_dropout, warning = self._check_mode(params, state, traced)
        last = self._last_layer(params, traced)
        # An optimizer that saw the frozen weights would still decay them.
        params, state = jax.eval_shape(lambda p, s: self._freeze(p, s), params, state)
        flat, layers = traverse_util.flatten_dict(params), self._network.layers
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
        moved = itertools.compress(paths, programs.is_computed(traced.jaxpr))
        return JaxModel(
            parameters=parameters,
            forward=self._forward,
            initialise=self._build,
            state_shapes=state,
            loss=self._file.loss,
            eval_outputs=self._file.eval_outputs,
            has_dropout=self._has_dropout,
            has_other_randomness=True,
            has_other_statistics=any(
                p[0] == "variables" and parameter_types.is_statistic(p[-1]) for p in moved
            ),
            has_objective=bool(self._file.objective),
            couples_examples=bool(self._workload.execution.micro_batch_size)
            and self._couples_examples,
            structure=digest,
            layer_types=frozenset(map(type, layers.values())),
            warning=warning,
        )

    def _freeze(self, params: Params, state: State) -> tuple[Params, State]:
        return self._split({"params": params, **(state or {})})

    def _last_layer(self, params: Params, traced: Any) -> Path | None:
        """The last that is called, among those with trained weights."""
        paths = list(programs.by_path(params))
        owners = {path[:-1] for path in paths if path not in self._frozen}
        if self._network.is_traceable:
            return next((at for at in reversed(self._network.layers) if at in owners), None)
        data = len(jax.tree.leaves(self._batch))
        number = programs.last_to_meet_data(traced.jaxpr, len(paths), data)
        return None if number is None else paths[number][:-1]

    def _try_training(self, params: Params, state: State) -> tuple[Any, list[Path]]:
        """Finds the frozen parameters, and refuses a loss that would be dropped. Returns the
        traced pass, and the paths of its results."""

        def run(params: Params, state: State, batch: DeviceBatch) -> dict[str, Any]:
            with self._file.calling(batch):
                outputs, new = self._run(params, state, batch, Call(True, _KEY))
            with self._task.explaining(f"the loss, given outputs {trees.describe(outputs)},"):
                loss = self._file.loss.compute(outputs, batch["targets"], 0.0)[0].sum()
            return {"loss": loss, "outputs": outputs, "variables": new}

        before, weights = generators.position(), programs.by_path(params)
        traced, shapes = jax.make_jaxpr(run, return_shape=True)(params, state, self._batch)
        if self._file.objective and generators.position() != before:
            raise UsageError(
                "jax_objective draws from NumPy or `random`, and every step would get the same "
                "numbers. Draw from its `key`."
            )
        results = programs.by_path(shapes)
        paths = list(results)

        def without_gradient(path: Path) -> set[Path]:
            zero = programs.zero_gradients(traced, paths.index(path), len(weights))
            return set(itertools.compress(weights, zero))

        names = {path: "/".join(path) for path in weights}
        is_trained = find(self._task, "jax_trainable") or (lambda name: True)
        frozen = {path for path in weights if not is_trained(names[path])}
        is_float = all(jnp.issubdtype(p.dtype, jnp.floating) for p in weights.values())
        frozen |= without_gradient(("loss",)) if weights and is_float else set()
        dtypes = {names[path]: str(p.dtype) for path, p in weights.items()}
        shared.check_weights(
            dtypes, set(map(names.__getitem__, frozen)), "jax_trainable(path) leaves out"
        )
        is_used = programs.is_used_for(traced.jaxpr, paths.index(("loss",)))
        for path in itertools.compress(paths, (not each for each in is_used)):
            what = self._as_extra_loss(path, results[path], state or {})
            if what and without_gradient(path) != weights.keys():
                raise self._file.dropped_loss(what, "put it behind stop_gradient")
        self._frozen = frozen
        return traced, paths

    def _as_extra_loss(
        self, path: Path, value: jax.ShapeDtypeStruct, state: Variables
    ) -> str | None:
        """What to call a result of a training pass, if it looks like a loss."""
        is_loss = self._file.looks_like_a_loss
        if not jnp.issubdtype(value.dtype, jnp.floating):
            return None
        if path[0] == "outputs":
            name = ".".join(path[1:])
            return f"the model's output {name}" if is_loss(name, value.shape) else None
        collection, *inner = (part for part in path[1:] if not part.isdigit() and part != "value")
        by_shape = collection not in (*state, *_FOR_LOGS)
        if is_loss(".".join((collection, *inner[-1:])), value.shape, by_shape):
            return f"{'/'.join(inner)} in the collection {collection!r}"
        return None

    def _check_mode(self, params: Params, state: State, training: Any) -> tuple[bool, str | None]:
        """Returns whether there are dropout layers, and any warning."""
        network: Any = self._network
        if isinstance(network, LinenNetwork):
            return network.check_mode(jax.eval_shape(self._joined, params, state), self._frozen)
        evaluate = functools.partial(self._run, call=Call(False, _KEY))
        in_eval = jax.make_jaxpr(evaluate)(params, state, self._batch)
        if not self._file.objective and programs.count_draws(in_eval.jaxpr):
            raise UsageError(
                "the model draws random numbers in eval mode. Is dropout on there? For noise, as "
                "in diffusion, define jax_objective(model, batch, key)."
            )
        dropouts = [x for x in network.layers.values() if isinstance(x, network.dropout_type)]
        drops = any(getattr(x, "rate", 0) or getattr(x, "p", 0) for x in dropouts)
        warnings = {
            "the model keeps its dropout in eval mode in training.": drops
            and not programs.count_draws(training.jaxpr),
            "jax_model() uses no key, so all seeds give the same weights.": not self._is_seeded,
        }
        return bool(dropouts), " And ".join(text for text in warnings if warnings[text]) or None

    @functools.cached_property
    def _couples_examples(self) -> bool:
        """It matters only if a batch is split. On a thread, so as to be outside any trace."""
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return bool(self._file.objective) and pool.submit(self._try_coupling).result()

    def _try_coupling(self) -> bool:
        model, batch = (
            self._new(_KEY, jax.jit),
            adapter.narrowed(self._workload.sample(shared.TRIED_ROWS)),
        )
        # Batch statistics couple examples too, and those have a rule of their own.
        call = Call(
            not any(map(parameter_types.is_statistic, (p[-1] for p in programs.by_path(model[1])))),
            _KEY,
        )

        @jax.jit
        def losses_of(model: tuple[Params, State], batch: DeviceBatch) -> jax.Array:
            return self._file.loss.compute(
                self._run(*model, batch, call)[0], batch["targets"], 0.0
            )[0]

        return shared.couples_rows(
            lambda part: np.asarray(losses_of(model, part)), batch, shared.TRIED_ROWS
        )


def _fields(layer: Any) -> dict[str, Any]:
    """The layer's settings, without the layers and the weights in it."""
    if dataclasses.is_dataclass(layer):
        return {field.name: vars(layer).get(field.name) for field in dataclasses.fields(layer)}
    return {name: value for name, value in vars(layer).items() if not hasattr(value, "shape")}
