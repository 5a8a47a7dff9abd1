"""Tells a parameter's type from its name, and from its layer's class where that is known."""

import re

from timetrial.workloads.spec import ParameterType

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


def by_name(name: str) -> ParameterType:
    found = (kind for pattern, kind in _TYPES.items() if re.search(pattern, name.lower()))
    return next(found, ParameterType.WEIGHT)


def is_statistic(name: str) -> bool:
    """Of a piece of a layer's state, such as `running_var`."""
    return bool(re.search(r"(^|_)(mean|var|variance|std)(_|$)", name))


def in_layer(layer_classes: list[type], name: str) -> ParameterType:
    """`layer_classes` lead from the model to the parameter's layer. They can't mislead as a name
    can, such as that of a dense layer in a `conv_block`."""
    *path, own = name.split(".")
    layer = " ".join(cls.__name__ for cls in layer_classes[-1].__mro__)
    kind = by_name(f"{layer}.{own}")
    in_attention = any(re.search("Attention|Attn", cls.__name__) for cls in layer_classes[-3:])
    if in_attention and kind in (ParameterType.WEIGHT, ParameterType.BIAS):
        return by_name(".".join(["attention", *path[-1:], own]))
    return kind
