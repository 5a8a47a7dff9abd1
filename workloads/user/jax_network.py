"""What `user.jax` needs of a model, be it written in Flax Linen, Flax NNX or Equinox."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import traverse_util

from timetrial.common import patching
from timetrial.workloads.losses import Outputs
from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.user.model import TRUE_IN_TRAINING, ModelFile, checked_objective, takes

Path = tuple[str, ...]
#: Nested dicts of arrays, by collection. The weights are under `params`.
Variables = dict[str, Any]

_TRUE_IN_EVALS = (
    *("deterministic", "use_running_average", "use_running_stats", "eval", "is_eval", "eval_mode"),
    *("evaluate", "evaluating", "evaluation", "inference", "is_inference", "inference_mode"),
    *("test", "is_test", "testing", "is_testing", "test_mode"),
)
#: A switch's values in an eval and in training, by its name.
FLAGS = dict.fromkeys(TRUE_IN_TRAINING, (False, True)) | dict.fromkeys(
    _TRUE_IN_EVALS, (True, False)
)
_EVAL_WORDS = ("eval", "evaluation", "test", "val", "valid", "validation", "inference", "predict")
_REQUIRED = inspect.Parameter.empty


@dataclasses.dataclass(frozen=True)
class Call:
    trains: bool
    #: Outside training it is only for an objective's draws.
    key: jax.Array
    #: None leaves each dropout layer its own.
    dropout_rate: jax.typing.ArrayLike | None = None


class Network(Protocol):
    #: Whether `init` can run inside `jax.jit`.
    is_traceable: bool
    #: Each layer by its path, once `init` has run.
    layers: dict[Path, Any]

    def init(self, key: jax.Array) -> Variables: ...

    def apply(
        self, variables: Variables, batch: DeviceBatch, call: Call
    ) -> tuple[Outputs, Variables]:
        """The outputs, and the collections that training changes or adds."""


def call_objective(
    file: ModelFile, model: Any, batch: DeviceBatch, call: Call, **more: Any
) -> Outputs:
    assert file.objective is not None
    more |= {"train": call.trains} if takes(file.objective, "train") else {}
    return file.objective(model, file.own_part(batch), jax.random.fold_in(call.key, 1), **more)


def checked(file: ModelFile, outputs: Outputs, batch: DeviceBatch, call: Call) -> Outputs:
    if not file.objective:
        return outputs
    return file.in_fp32(checked_objective(outputs, batch, call.trains))


def defaults_of(method: Callable[..., Any] | None) -> dict[str, Any]:
    parameters = inspect.signature(method).parameters if method else {}
    return {name: each.default for name, each in parameters.items()}


def switches_among(defaults: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The arguments or fields that tell the mode, with their values in evals and in training."""
    found: dict[str, tuple[Any, Any]] = {}
    for name, default in defaults.items():
        is_open = default is _REQUIRED or default is None
        if name in FLAGS and (is_open or isinstance(default, int)):
            found[name] = FLAGS[name]
        elif name in ("mode", "phase") and isinstance(default, str) and default in _EVAL_WORDS:
            found[name] = (default, "train")
        elif name in ("mode", "phase") and (default is _REQUIRED or default in ("train",)):
            found[name] = ("eval", "train")
    return found


def mode_keywords(method: Callable[..., Any], trains: bool, given: int = 0) -> dict[str, Any]:
    """For those of the method's switches that don't come among its first `given` arguments."""
    switches = switches_among(dict(list(defaults_of(method).items())[given:]))
    return {name: values[trains] for name, values in switches.items()}


def telling_mode(model: Any, trains: bool) -> contextlib.AbstractContextManager[None]:
    """An objective calls the model without its argument `train`."""
    if not (callable(model) and mode_keywords(model, trains)):
        return contextlib.nullcontext()
    stock = type(model).__call__

    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        method = functools.partial(stock, layer)
        return method(*args, **mode_keywords(method, trains, len(args)) | kwargs)

    return patching.attributes(type(model), __call__=call)


def drop(x: jax.Array, rate: Any, key: jax.Array, shared_axes: Sequence[int]) -> jax.Array:
    """Flax's dropout, at a rate that may be traced."""
    shared = {axis % x.ndim for axis in shared_axes}
    shape = [1 if axis in shared else size for axis, size in enumerate(x.shape)]
    is_kept = jax.random.bernoulli(key, 1.0 - rate, shape)
    return jnp.where(is_kept, x / jnp.where(rate < 1, 1 - rate, 1), 0).astype(x.dtype)


def nested(paths: Sequence[Path], leaves: Sequence[jax.Array]) -> Variables:
    return traverse_util.unflatten_dict(dict(zip(paths, leaves, strict=True)))
