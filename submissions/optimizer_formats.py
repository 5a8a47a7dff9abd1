"""`--state_precision` and `--weight_precision`: what both frameworks share.

The formats go around a plug-in, whose file and digest are thus the same in all of them. The
optimizer computes in fp32. Its state is widened for the update, and narrowed again after it.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.workloads import spec
from timetrial.workloads.adapter import Adapter

BLOCK_SIZE = 256
#: Smaller tensors stay fp32. A single number is a counter, and 4,096 is torchao's limit.
LEAST_SIZE = {"bf16": 2, "8bit": 4096}
#: State of these names is a copy of the weights and no statistic: Schedule-Free's iterate, ASGD's
#: average, and where Prodigy, DoG or Mechanic started. It stays fp32.
WEIGHT_COPIES = ("z", "ax", "p0", "params0", "init_params", "x0")
#: So do SOAP's and Shampoo's matrices. Rounding would drown a factor's small eigenvalues, and
#: leave a basis that isn't orthogonal.
KEPT_IN_FP32 = (*WEIGHT_COPIES, "kronecker_factors", "eigenbases", "inverse_roots")
#: The bits of an fp32 number that bf16 lacks.
LOW_BITS = 0xFFFF


class Code(NamedTuple):
    """The 8-bit code as tables. Each has the half for blocks without a negative number first."""

    #: The value of each code, as a share of the block's largest magnitude.
    levels: np.ndarray
    #: The least share that gets the next code.
    limits: np.ndarray
    #: By a share's upper 16 bits: the place in `levels` of its code, or of the one below that.
    guesses: np.ndarray


@functools.cache
def code() -> Code:
    """The dynamic code of Dettmers et al. (2022), which bitsandbytes and torchao use."""
    starts = np.arange(2**16, dtype=np.uint32) << 16
    lowest = np.where(starts < 2**31, starts, starts | LOW_BITS).view(np.float32)
    levels = np.stack([_levels(is_signed=False), _levels(is_signed=True)])
    limits = np.pad((levels[:, 1:] + levels[:, :-1]) / 2, ((0, 0), (0, 1)), constant_values=np.inf)
    # Unlike theirs. A second moment of zero would leave its mean to be divided by epsilon alone.
    limits[0, 0] = np.finfo(np.float32).tiny
    guesses = [256 * half + limits[half, :-1].searchsorted(lowest, "right") for half in (0, 1)]
    return Code(levels.ravel(), limits.ravel(), np.concatenate(guesses).astype(np.int32))


def _levels(is_signed: bool) -> np.ndarray:
    """Seven decades, each cut into twice as many equal parts as the one below, and 0 and 1."""
    decades = []
    for decade in range(7):
        parts = 2 ** (decade + (not is_signed))
        decades.append(10.0 ** (decade - 6) * (0.1 + 0.9 * (np.arange(parts) + 0.5) / parts))
    sizes = np.concatenate(decades)
    return np.sort([0, 1, *sizes, *(-sizes if is_signed else ())]).astype(np.float32)


def stream_of(key: Any, number: int) -> Any:
    """Where a step's draws for the weight of that number start. `key` is two int32 numbers."""
    return _hashed(_hashed(key[:1] + number) ^ key[1:])


def noise(counters: Any) -> Any:
    """16 random bits for each int32 counter, the same in any framework and on any device."""
    return _hashed(counters) & LOW_BITS


def _hashed(x: Any) -> Any:
    """MurmurHash3's last step. The masks undo the sign that a shift of an int32 brings in."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * (0x85EBCA6B - 2**32)
    x = (x ^ ((x >> 13) & 0x7FFFF)) * (0xC2B2AE35 - 2**32)
    return x ^ ((x >> 16) & 0xFFFF)


@dataclasses.dataclass(frozen=True)
class Operations:
    """One framework's functions."""

    #: Makes the Kahan terms of the parameters: zeros in bf16.
    new_remainders: Callable[[spec.ParameterContainer], Any]
    #: Takes the parameters, their Kahan terms or None, the format and a key. Returns the first two.
    round_weights: Callable[..., tuple[spec.ParameterContainer, Any]]
    #: Takes a call of `update_params`, the parameters, the format and whether an earlier step has
    #: narrowed any state. Returns the call's result, and whether any is narrow, or None if it is
    #: too early to tell.
    update: Callable[..., tuple[spec.UpdateReturn, bool | None]]


def with_formats(
    operations: Operations, plugin: Mapping[str, Any]
) -> dict[str, Callable[..., Any]]:
    """The functions that replace the plug-in's own. Their state holds the plug-in's as `own`."""

    def init_optimizer_state(workload: Adapter, params: Any, *rest: Any) -> spec.OptimizerState:
        own = plugin["init_optimizer_state"](workload, params, *rest)
        is_kahan = workload.execution.weight_precision == "bf16_kahan"
        remainders = operations.new_remainders(params) if is_kahan else None
        return {"own": own, "remainders": remainders, "is_narrow": False}

    def data_selection(workload: Adapter, queue: Any, state: Any, *rest: Any) -> Any:
        return plugin["data_selection"](workload, queue, state["own"], *rest)

    @functools.wraps(plugin["update_params"])  # The runner reads its signature.
    def update_params(optimizer_state: Any, **given: Any) -> spec.UpdateReturn:
        state, execution = dict(optimizer_state), given["workload"].execution
        step = functools.partial(plugin["update_params"], optimizer_state=state["own"], **given)
        if (name := execution.state_precision) == "fp32":
            returned = step()
        else:
            params = given["current_param_container"]
            returned, is_narrow = operations.update(step, params, name, state["is_narrow"])
            if is_narrow is False:
                raise _nothing_to_narrow(name)
            state["is_narrow"] = bool(is_narrow)
        state["own"], params, model_state = returned
        if (name := execution.weight_precision) != "fp32":
            params, state["remainders"] = operations.round_weights(
                params, state["remainders"], name, given["rng"]
            )
        return state, params, model_state

    def prepare_for_eval(optimizer_state: Any, **given: Any) -> spec.UpdateReturn:
        own, *model = plugin["prepare_for_eval"](optimizer_state=optimizer_state["own"], **given)
        return optimizer_state | {"own": own}, *model

    functions: dict[str, Callable[..., Any]] = {
        "init_optimizer_state": init_optimizer_state,
        "data_selection": data_selection,
        "update_params": update_params,
        "prepare_for_eval": prepare_for_eval,
    }
    return {name: function for name, function in functions.items() if plugin.get(name)}


def _nothing_to_narrow(name: str) -> UsageError:
    return UsageError(
        f"the plug-in's step has no state for --state_precision={name} to narrow. That takes an "
        f"fp32 tensor of at least {LEAST_SIZE[name]:,} numbers, in the `state` of a torch.optim "
        "optimizer or in the state that jax_recipe.train_step gets. Leave the flag out."
    )
