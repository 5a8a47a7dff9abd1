"""Finds how a user's Flax module is told to train, and checks by its behaviour that it does."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from flax import linen as nn

from timetrial.common.errors import UsageError
from timetrial.workloads.user import model as shared

Path = tuple[str, ...]

_TRUE_IN_EVALS = (
    *("deterministic", "use_running_average", "use_running_stats", "eval", "is_eval", "eval_mode"),
    *("evaluate", "evaluating", "evaluation", "inference", "is_inference", "inference_mode"),
    *("test", "is_test", "testing", "is_testing", "test_mode"),
)
#: A switch's values in an eval and in training, by its name.
_FLAGS = dict.fromkeys(shared.TRUE_IN_TRAINING, (False, True))
_FLAGS |= dict.fromkeys(_TRUE_IN_EVALS, (True, False))
_EVAL_WORDS = ("eval", "evaluation", "test", "val", "valid", "validation", "inference", "predict")
_REQUIRED = inspect.Parameter.empty
_ADVICE = "Give the module's __call__ an argument `train`, and pass it on to each layer."


@dataclasses.dataclass(frozen=True)
class Switches:
    """The module's arguments and fields that tell its mode, each with its two values."""

    module: nn.Module
    arguments: Mapping[str, tuple[Any, Any]]
    fields: Mapping[str, tuple[Any, Any]]

    def in_mode(self, trains: bool, arguments: Any) -> tuple[nn.Module, Any, dict[str, Any]]:
        """The module and its positional and keyword arguments, which are the data's and more."""
        fields = {name: values[trains] for name, values in self.fields.items()}
        module, (positional, keywords) = self.module, arguments
        keywords = keywords | {name: values[trains] for name, values in self.arguments.items()}
        if type(module).__name__.startswith("Checkpoint"):  # `nn.remat` traces every keyword.
            bound = inspect.signature(module.__call__).bind(*positional, **keywords)
            positional, keywords = bound.args, bound.kwargs
        return module.clone(**fields) if fields else module, positional, keywords

    def flipped(self, of_data: Collection[str]) -> Iterator[tuple[str, "Switches"]]:
        """For each other flag that the module has: these switches, with that flag turned over."""
        for kind, flags in (
            ("arguments", _defaults(self.module.__call__)),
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


def find(
    module: nn.Module, of_data: Collection[str], trace: Callable[[Switches], object]
) -> Switches:
    """By their names. `trace` raises if the module doesn't take them."""
    defaults = {name: v for name, v in _defaults(module.__call__).items() if name not in of_data}
    arguments = _named(defaults)
    # Beside an argument, a field of another name is a setting, such as that of a frozen norm.
    given = {name: v for name, v in vars(module).items() if not arguments or name in arguments}
    fields = _named({name: v for name, v in given.items() if not arguments or v is not None})
    # `nn.merge_param` refuses a value that is given both ways.
    arguments = {k: v for k, v in arguments.items() if k not in fields or defaults[k] is not None}

    def takes(flags: Mapping[str, Any]) -> bool:
        with contextlib.suppress(Exception):
            trace(Switches(module, flags, fields))
            return True
        return False

    kinds = [each.kind for each in inspect.signature(module.__call__).parameters.values()]
    if inspect.Parameter.VAR_KEYWORD in kinds and not arguments:
        flags = {name: values for name, values in _FLAGS.items() if name not in of_data}
        # It may look up the names that it knows, or hand them all to a layer that knows one.
        arguments = flags if takes(flags) else {k: v for k, v in flags.items() if takes({k: v})}
    return Switches(module, arguments, fields)


def _defaults(method: Callable[..., Any]) -> dict[str, Any]:
    return {name: each.default for name, each in inspect.signature(method).parameters.items()}


def _named(defaults: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    found: dict[str, tuple[Any, Any]] = {}
    for name, default in defaults.items():
        is_open = default is _REQUIRED or default is None
        if name in _FLAGS and (is_open or isinstance(default, int)):
            found[name] = _FLAGS[name]
        elif name in ("mode", "phase") and isinstance(default, str) and default in _EVAL_WORDS:
            found[name] = (default, "train")
        elif name in ("mode", "phase") and (default is _REQUIRED or default in ("train",)):
            found[name] = ("eval", "train")
    return found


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
            defaults = _defaults(functools.partial(method, layer))
            given = dict(zip(defaults, args, strict=False)) | kwargs
            for name in _named(defaults).keys() - given.keys():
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
