"""How the shared, PyTorch-named tensors map onto the JAX parameter tree."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from flax import traverse_util

from timetrial.workloads.lm import weights
from timetrial.workloads.lm.shape import ModelShape
from timetrial.workloads.spec import ParameterType, ShapeTuple

_PATHS = {
    "embed_tokens.weight": "embed/embedding",
    "attn.attn_scale": "CausalAttn_0/attn_scale",
    "attn.w_out.weight": "CausalAttn_0/attn_out_proj/kernel",
    "attn_norm.weight": "RMSNorm_0/scale",
    "mlp.fc1.weight": "Mlp_0/Dense_0/kernel",
    "mlp.fc2.weight": "Mlp_0/Dense_1/kernel",
    "mlp_norm.weight": "RMSNorm_1/scale",
    "out_norm.weight": "out_ln/scale",
}
_QKV_TYPES = {
    "query": ParameterType.ATTENTION_Q,
    "key": ParameterType.ATTENTION_K,
    "value": ParameterType.ATTENTION_V,
}


def leaves(name: str, values: np.ndarray, model: ModelShape) -> Iterator[tuple[str, np.ndarray]]:
    """The JAX paths and views of one shared tensor."""
    if not name.startswith("layers."):
        yield _PATHS[name], values
        return
    _, layer, rest = name.split(".", 2)
    if rest in _PATHS:
        yield f"blocks_{layer}/{_PATHS[rest]}", values.T
        return
    kernels_3HKD = values.reshape(3, model.heads, model.head_size, model.width)
    for part, kernel_HKD in zip(_QKV_TYPES, kernels_3HKD, strict=True):
        yield f"blocks_{layer}/CausalAttn_0/{part}/kernel", kernel_HKD.transpose(2, 0, 1)


def shapes_and_types(model: ModelShape) -> tuple[dict[str, Any], dict[str, Any]]:
    shapes, types = {}, {}
    for tensor in weights.tensor_specs(model):
        for path, view in leaves(tensor.name, np.broadcast_to(0, tensor.shape), model):
            shapes[path] = ShapeTuple(view.shape)
            types[path] = _QKV_TYPES.get(path.split("/")[-2], tensor.type)
    return nest(shapes), nest(types)


def nest(by_path: dict[str, Any]) -> dict[str, Any]:
    return traverse_util.unflatten_dict(by_path, sep="/")
