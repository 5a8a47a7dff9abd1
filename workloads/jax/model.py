"""What a family's `jax_model` returns."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax

from timetrial.workloads.losses import Outputs
from timetrial.workloads.model import DeviceBatch, Model
from timetrial.workloads.param_spec import Seed
from timetrial.workloads.precision import Policy

#: Nested dicts of arrays.
Params: TypeAlias = dict[str, Any]
#: What isn't trained, such as batch statistics, as nested dicts by collection.
State: TypeAlias = dict[str, Any] | None
#: The collection of the weights which aren't trained.
FROZEN = "frozen_params"


@dataclasses.dataclass(frozen=True)
class Mode:
    """How one call of the model computes."""

    policy: Policy
    #: None outside training.
    rng: jax.typing.ArrayLike | None = None
    #: None is the model's own.
    dropout_rate: jax.typing.ArrayLike | None = None
    uses_batch_statistics: bool = False
    #: For what an objective draws outside training.
    eval_seed: jax.typing.ArrayLike = 0
    #: As in `quantised.Pass`.
    tallies: dict[str, jax.Array] | None = None


Forward: TypeAlias = Callable[[Params, State, DeviceBatch, Mode], tuple[Outputs, State]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class JaxModel(Model):
    #: Returns the outputs and the new state. `functional.forward` makes one.
    forward: Forward
    #: Makes a new model on the mesh, whose state has `state_shapes`. Without it, the weights are
    #: the initial ones of `parameters`, which are the same in PyTorch.
    initialise: Callable[[Seed], tuple[Params, State]] | None = None
    state_shapes: State = None
    #: Makes the batch that plug-ins get, from the host's compact one for that many devices.
    preprocess: Callable[[DeviceBatch, int], DeviceBatch] | None = None
    #: Returns further eval outputs that take a search, such as translations.
    decode: Callable[[Params, DeviceBatch], dict[str, jax.Array]] | None = None
    #: Whether norms take the batch's statistics, given whether the mode is training and
    #: `update_batch_norm`. With it, `model_fn` has AlgoPerf's `use_running_average_bn` too.
    uses_batch_statistics: Callable[[bool, bool], bool] | None = None
    #: The axes that `weights` need in order to mask whole examples.
    weights_ndim: int = 1
    #: For a model that makes its own casts: a dense layer's product, and its attention kernel.
    linear: Callable[[jax.Array, jax.Array, Policy], jax.Array] | None = None
    attention_kernel: str = "xla"
