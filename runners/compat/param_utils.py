"""`algoperf.param_utils`: shapes, and types by name, of any parameters that a plug-in has."""

import re
from collections.abc import Mapping
from typing import Any

from timetrial.workloads.spec import ParameterType, ShapeTuple

__all__ = ["jax_param_shapes", "jax_param_types", "pytorch_param_shapes", "pytorch_param_types"]

_BATCH_NORM, _LAYER_NORM = r"batch_?norm|(\b|_)bn\d*\b", r"norm|(\b|_)ln(\b|_|\d)"
_ATTENTION = r"(attn|attention).*"
#: The first that matches a parameter's dotted name in lower case counts.
_TYPES = {
    rf"({_BATCH_NORM}).*bias$": ParameterType.BATCH_NORM_BIAS,
    _BATCH_NORM: ParameterType.BATCH_NORM_SCALE,
    rf"({_LAYER_NORM}).*bias$": ParameterType.LAYER_NORM_BIAS,
    _LAYER_NORM: ParameterType.LAYER_NORM_SCALE,
    _ATTENTION + "bias$": ParameterType.ATTENTION_BIAS,
    "bias$": ParameterType.BIAS,
    "conv": ParameterType.CONV_WEIGHT,
    "embed": ParameterType.EMBEDDING,
    _ATTENTION + "(qkv|in_proj)": ParameterType.ATTENTION_QKV,
    _ATTENTION + "kv_proj": ParameterType.ATTENTION_KV,
    _ATTENTION + "(query|q_proj)": ParameterType.ATTENTION_Q,
    _ATTENTION + "(key|k_proj)": ParameterType.ATTENTION_K,
    _ATTENTION + "(value|v_proj)": ParameterType.ATTENTION_V,
    _ATTENTION + "out": ParameterType.ATTENTION_OUT,
}


def pytorch_param_shapes(model: Any) -> dict[str, ShapeTuple]:
    return {name: ShapeTuple(tuple(p.shape)) for name, p in model.named_parameters()}


def pytorch_param_types(param_shapes: Mapping[str, ShapeTuple]) -> dict[str, ParameterType]:
    return {name: _type(name) for name in param_shapes}


def jax_param_shapes(params: Any) -> Any:
    import jax

    return jax.tree.map(lambda leaf: ShapeTuple(leaf.shape), params)


def jax_param_types(param_shapes: Mapping[str, Any], parent_name: str = "") -> dict[str, Any]:
    return {
        name: jax_param_types(part, f"{parent_name}.{name}")
        if isinstance(part, Mapping)
        else _type(f"{parent_name}.{name}")
        for name, part in param_shapes.items()
    }


def _type(name: str) -> ParameterType:
    found = (kind for pattern, kind in _TYPES.items() if re.search(pattern, name.lower()))
    return next(found, ParameterType.WEIGHT)
