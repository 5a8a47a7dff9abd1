"""The baseline that TIMETRIAL_BASELINE names, which leaves what it computes in the working folder.

`weights_<n>.npz` has the weights after n steps. `gradients.npz` has AdamW's first gradients, up to
a factor. `attention.json` has the attention operators that PyTorch ran in the second step.
"""

import json
import os
import runpy
from pathlib import Path
from typing import Any

import numpy as np

from timetrial.common import trees
from timetrial.runners.plugins import plugin_source

#: Added to the initial weights, whose zeros would hide most of a model from the first gradient.
_NOISE = 0.03
_NAME, _FRAMEWORK = os.environ["TIMETRIAL_BASELINE"], os.environ["TIMETRIAL_FRAMEWORK"]

_baseline = runpy.run_path(str(plugin_source.locate(_NAME, _FRAMEWORK)))
get_batch_size, data_selection = _baseline["get_batch_size"], _baseline["data_selection"]
init_optimizer_state = _baseline["init_optimizer_state"]
if "prepare_for_eval" in _baseline:
    prepare_for_eval = _baseline["prepare_for_eval"]


def update_params(current_param_container: Any, global_step: int, **arguments: Any) -> Any:
    params = current_param_container
    # Another baseline may have copied the initial weights.
    records_gradients = global_step == 0 and _NAME == "adamw"
    if records_gradients:
        params = _with_noise(params)
    if global_step == 0:
        _save("weights_0", params)
    arguments |= {"current_param_container": params, "global_step": global_step}
    is_profiled = _FRAMEWORK == "pytorch" and global_step == 1
    update = _profiled if is_profiled else _baseline["update_params"]
    state, params, model_state = update(**arguments)
    _save(f"weights_{global_step + 1}", params)
    if records_gradients:
        _save("gradients", _gradients(state, params))
    return state, params, model_state


def _with_noise(params: Any) -> Any:
    draws = np.random.RandomState(0)

    def noise(weights: Any) -> np.ndarray:
        return draws.normal(0, _NOISE, weights.shape).astype(np.float32)

    if _FRAMEWORK == "jax":
        import jax

        return jax.tree.map(lambda p: jax.device_put(np.asarray(p) + noise(p), p.sharding), params)
    for p in params.parameters():
        p.detach().add_(p.new_tensor(noise(p)))
    return params


def _gradients(state: Any, params: Any) -> Any:
    if _FRAMEWORK == "jax":
        import optax

        return optax.tree.get(state[0], "mu")
    return {name: p.grad for name, p in params.named_parameters()}


def _profiled(**arguments: Any) -> Any:
    from torch import profiler

    with profiler.profile(activities=[profiler.ProfilerActivity.CPU]) as profile:
        returned = _baseline["update_params"](**arguments)
    names = {event.name for event in profile.events() if "::_scaled_dot_product" in event.name}
    Path("attention.json").write_text(json.dumps(sorted(names)))
    return returned


def _save(name: str, tree: Any) -> None:
    tree = dict(tree.named_parameters()) if hasattr(tree, "named_parameters") else tree
    if _FRAMEWORK == "pytorch":
        tree = trees.apply(lambda tensor: tensor.detach().cpu(), tree)
    arrays: dict[str, Any] = {path: np.asarray(leaf) for path, leaf in trees.named_leaves(tree)}
    np.savez(name, **arrays)
