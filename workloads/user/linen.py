"""Runs a user's Linen module: finds how it is told to train, and checks that it then does."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import linen as nn
from flax import traverse_util

from timetrial.common.errors import UsageError
from timetrial.workloads.jax import autocast, programs
from timetrial.workloads.losses import Outputs
from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.user.jax_network import (
    FLAGS,
    Call,
    Path,
    Variables,
    call_objective,
    defaults_of,
    drop,
    mode_keywords,
    switches_among,
)
from timetrial.workloads.user.model import ModelFile

_KEY: Any = np.zeros(2, np.uint32)
_ADVICE = "Give the module's __call__ an argument `train`, and pass it on to each layer."


class LinenNetwork:
    is_traceable = True

    def __init__(self, module: nn.Module, file: ModelFile, sample: DeviceBatch) -> None:
        self._file, self._sample, self.layers = file, sample, dict[Path, Any]()
        self._switches = _find(
            module,
            file.keywords,
            lambda switches: jax.eval_shape(functools.partial(self._init, switches), _KEY),
        )

    def init(self, key: jax.Array) -> Variables:
        def note(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            if context.module.scope is not None and context.method_name != "setup":
                called.pop(context.module.path, None)  # The last one called comes last.
                called[context.module.path] = context.module
            return method(*args, **kwargs)

        called: dict[Path, nn.Module] = {}
        with nn.intercept_methods(note):
            variables = self._init(self._switches, key)
        self.layers = self.layers or called
        # What `sow` has collected is in tuples, and isn't state.
        return {
            name: part
            for name, part in variables.items()
            if not any(isinstance(v, tuple) for v in traverse_util.flatten_dict(part).values())
        }

    def _init(self, switches: "Switches", key: jax.Array) -> Variables:
        batch = jax.tree.map(jax.numpy.asarray, self._sample)
        module, positional, keywords = self._arguments(switches, batch, Call(True, key))
        return dict(nn.meta.unbox(module.init(_streams(key), *positional, **keywords)))

    def apply(
        self, variables: Variables, batch: DeviceBatch, call: Call
    ) -> tuple[Outputs, Variables]:
        def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            layer = context.module if context.method_name == "__call__" else None
            if isinstance(layer, nn.Dropout) and call.dropout_rate is not None:
                method = functools.partial(_drop, layer, call.dropout_rate)
            return keep_type(method, args, kwargs, context)

        module, positional, keywords = self._arguments(self._switches, batch, call)
        keywords["rngs"] = _streams(call.key) if call.trains or self._file.objective else {}
        keywords["mutable"] = nn.DenyList("params") if call.trains else []
        with nn.intercept_methods(intercept):
            return module.apply(variables, *positional, **keywords)

    def _arguments(
        self, switches: "Switches", batch: DeviceBatch, call: Call
    ) -> tuple[Any, Any, dict[str, Any]]:
        """The module in the call's mode, and what its `init` and `apply` get."""
        if not self._file.objective:
            return switches.in_mode(call.trains, self._file.arguments(batch))

        def tell_mode(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            if context.module.scope is not None and not context.module.path:
                kwargs = mode_keywords(method, call.trains, len(args)) | kwargs
            return method(*args, **kwargs)

        def objective(model: nn.Module) -> Outputs:
            with nn.intercept_methods(tell_mode):
                return call_objective(self._file, model, batch, call)

        return switches.with_fields(call.trains), (), {"method": objective}

    def check_mode(self, variables: Variables, frozen: Collection[Path]) -> tuple[bool, str | None]:
        """Refuses layers that are in the wrong mode. Returns whether dropout layers train, and
        any warning."""
        switches = self._switches
        has_switch = bool(switches.arguments or switches.fields)

        def trace(switches: Switches, trains: bool) -> tuple[Layers, int, int]:
            """Beside the layers: how often the pass draws, and how much state it changes."""
            layers, state = Layers(), [name for name in variables if name != "params"]

            def run(variables: Variables, batch: DeviceBatch) -> tuple[Outputs, Variables]:
                module, positional, keywords = self._arguments(switches, batch, Call(trains, _KEY))
                keywords["mutable"] = nn.DenyList("params") if trains else state
                with nn.intercept_methods(layers):
                    return module.apply(variables, *positional, **keywords, rngs=_streams(_KEY))

            traced, (outputs, _) = jax.make_jaxpr(run, return_shape=True)(variables, self._sample)
            changed = programs.is_computed(traced.jaxpr)[len(jax.tree.leaves(outputs)) :]
            return layers, programs.count_draws(traced.jaxpr), sum(changed)

        def is_frozen(path: Path) -> bool:
            """A layer without parameters goes by the nearest module around it that has some."""
            inside = {p for p in programs.by_path(variables["params"]) if p[: len(path)] == path}
            return inside <= set(frozen) if inside else is_frozen(path[:-1])

        def other_switch() -> str:
            if not layers.idle and has_switch:
                return ""
            for name, flipped in switches.flipped(self._file.keywords):
                with contextlib.suppress(Exception):  # As when the flag adds a layer.
                    if sum(trace(flipped, False)[1:]) > sum(trace(switches, False)[1:]):
                        return name
            return ""

        layers, draws, _ = trace(switches, True)
        idle = layers.check(is_frozen, other_switch, may_draw=has_switch or draws > 0)
        in_evals = trace(switches, False)[0].training if self._file.objective else {}
        for path in (path for path, layer in in_evals.items() if _has_two_modes(layer)):
            raise UsageError(f"{'/'.join(path)} would stay in training mode in evals. {_ADVICE}")
        warning = f"the model keeps {', '.join(idle)} in eval mode in training." if idle else None
        return any(isinstance(each, nn.Dropout) for each in layers.training.values()), warning


def _streams(key: jax.Array) -> dict[str, jax.Array]:
    return dict(zip(("params", "dropout"), jax.random.split(key), strict=True))


def keep_type(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """In bf16 these layers give the type that they get, as PyTorch's do."""
    result = method(*args, **kwargs)
    keeps = isinstance(context.module, nn.BatchNorm | nn.InstanceNorm | nn.Dropout)
    if keeps and context.method_name == "__call__":
        given = args[0] if args else kwargs.get("x", kwargs.get("inputs"))
        return autocast.typed_like(given, result)
    return result


def _drop(
    layer: nn.Dropout, rate: Any, inputs: jax.Array, deterministic: Any = None, rng: Any = None
) -> jax.Array:
    if nn.merge_param("deterministic", layer.deterministic, deterministic):
        return inputs
    key = layer.make_rng(layer.rng_collection) if rng is None else rng
    return drop(inputs, rate, key, layer.broadcast_dims)


def _call_of(module: nn.Module) -> Callable[..., Any]:
    """An objective may call other methods only."""
    return module.__call__ if callable(module) else lambda: None


@dataclasses.dataclass(frozen=True)
class Switches:
    """The module's arguments and fields that tell its mode, each with its two values."""

    module: nn.Module
    arguments: Mapping[str, tuple[Any, Any]]
    fields: Mapping[str, tuple[Any, Any]]

    def in_mode(self, trains: bool, arguments: Any) -> tuple[nn.Module, Any, dict[str, Any]]:
        """The module and its positional and keyword arguments, which are the data's and more."""
        module, (positional, keywords) = self.module, arguments
        keywords = keywords | {name: values[trains] for name, values in self.arguments.items()}
        if type(module).__name__.startswith("Checkpoint"):  # `nn.remat` traces every keyword.
            bound = inspect.signature(_call_of(module)).bind(*positional, **keywords)
            positional, keywords = bound.args, bound.kwargs
        return self.with_fields(trains), positional, keywords

    def with_fields(self, trains: bool) -> nn.Module:
        fields = {name: values[trains] for name, values in self.fields.items()}
        return self.module.clone(**fields) if fields else self.module

    def flipped(self, of_data: Collection[str]) -> Iterator[tuple[str, "Switches"]]:
        """For each other flag that the module has: these switches, with that flag turned over."""
        for kind, flags in (
            ("arguments", defaults_of(_call_of(self.module))),
            ("fields", vars(self.module)),
        ):
            for name, value in flags.items():
                if isinstance(value, bool) and name not in (
                    *self.arguments,
                    *self.fields,
                    *of_data,
                ):
                    changes: Any = {kind: {**getattr(self, kind), name: (not value, not value)}}
                    yield name, dataclasses.replace(self, **changes)


def _find(
    module: nn.Module, of_data: Collection[str], trace: Callable[[Switches], object]
) -> Switches:
    """By their names. `trace` raises if the module doesn't take them."""
    defaults = {name: v for name, v in defaults_of(_call_of(module)).items() if name not in of_data}
    arguments = switches_among(defaults)
    # Beside an argument, a field of another name is a setting, such as that of a frozen norm.
    given = {name: v for name, v in vars(module).items() if not arguments or name in arguments}
    fields = switches_among(
        {name: v for name, v in given.items() if not arguments or v is not None}
    )
    # `nn.merge_param` refuses a value that is given both ways.
    arguments = {k: v for k, v in arguments.items() if k not in fields or defaults[k] is not None}

    def takes(flags: Mapping[str, Any]) -> bool:
        with contextlib.suppress(Exception):
            trace(Switches(module, flags, fields))
            return True
        return False

    kinds = [each.kind for each in inspect.signature(_call_of(module)).parameters.values()]
    if inspect.Parameter.VAR_KEYWORD in kinds and not arguments:
        flags = {name: values for name, values in FLAGS.items() if name not in of_data}
        # It may look up the names that it knows, or hand them all to a layer that knows one.
        arguments = flags if takes(flags) else {k: v for k, v in flags.items() if takes({k: v})}
    return Switches(module, arguments, fields)


class Layers:
    """Intercepts a training pass, to see which dropout layers and batch norms are in training."""

    def __init__(self) -> None:
        self.training: dict[Path, nn.Module] = {}
        self.idle: dict[Path, nn.Module] = {}
        #: The modules whose own switch was left at its default, with its name.
        self.not_told: dict[Path, str] = {}
        #: The modules whose code asks for random numbers, whether or not the pass got to it.
        self.random: list[Path] = []

    def __call__(self, call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        method: Any = getattr(type(layer), context.method_name, None)
        if layer.scope is not None and inspect.isfunction(method := inspect.unwrap(method)):
            defaults = defaults_of(functools.partial(method, layer))
            given = dict(zip(defaults, args, strict=False)) | kwargs
            for name in switches_among(defaults).keys() - given.keys():
                if defaults[name] is not None:
                    self.not_told[layer.path] = name
            if switch := context.method_name == "__call__" and _switch_of(layer):
                is_idle = getattr(layer, switch) or given.get(switch)
                (self.idle if is_idle else self.training)[layer.path] = layer
            elif "make_rng" in method.__code__.co_names and "flax." not in method.__module__:
                self.random.append(layer.path)
        return call(*args, **kwargs)

    def check(
        self, is_frozen: Callable[[Path], bool], other_switch: Callable[[], str], may_draw: bool
    ) -> list[str]:
        """Refuses layers that stay in eval mode, unless the model plainly means them to, and
        returns those. Without `may_draw`, hand-written dropout is among them."""
        idle = [
            at for at, each in self.idle.items() if _has_two_modes(each) and at not in self.training
        ]
        idle = [at for at in idle + self.random * (not may_draw) if not is_frozen(at)]
        names = ["/".join(path) or "the model" for path in idle]
        problem = f"{', '.join(names[:3]) or 'the model'} would train in eval mode"
        if (idle or not self.training) and (flag := other_switch()):
            raise UsageError(
                f"{problem}: `{flag}` switches the mode, and timetrial doesn't know that name. "
                + _ADVICE
            )
        for owner, name in self.not_told.items():
            if any(path[: len(owner)] == owner for path in idle):
                raise UsageError(f"{problem}: {'/'.join(owner)} is never given its `{name}`.")
        if idle and not self.training:
            raise UsageError(
                f"{problem}. {_ADVICE} To fix a BatchNorm's statistics, give it momentum=1."
            )
        return names


def _switch_of(layer: nn.Module) -> str | None:
    if isinstance(layer, nn.MultiHeadDotProductAttention):
        return "deterministic" if _has_two_modes(layer) else None
    if isinstance(layer, nn.Dropout):
        return "deterministic"
    return "use_running_average" if isinstance(layer, nn.BatchNorm) else None


def _has_two_modes(layer: Any) -> bool:
    if isinstance(layer, nn.BatchNorm):
        return layer.momentum != 1
    rate = layer.rate if isinstance(layer, nn.Dropout) else layer.dropout_rate
    return not isinstance(rate, int | float) or rate > 0
