"""`algoperf.param_utils`: shapes, and types by name, of any parameters that a plug-in has."""

from collections.abc import Mapping
from typing import Any

from timetrial.workloads import parameter_types
from timetrial.workloads.spec import ParameterType, ShapeTuple

__all__ = ["jax_param_shapes", "jax_param_types", "pytorch_param_shapes", "pytorch_param_types"]


def pytorch_param_shapes(model: Any) -> dict[str, ShapeTuple]:
    return {name: ShapeTuple(tuple(p.shape)) for name, p in model.named_parameters()}


def pytorch_param_types(param_shapes: Mapping[str, ShapeTuple]) -> dict[str, ParameterType]:
    return {name: parameter_types.by_name(name) for name in param_shapes}


def jax_param_shapes(params: Any) -> Any:
    import jax

    return jax.tree.map(lambda leaf: ShapeTuple(leaf.shape), params)


def jax_param_types(param_shapes: Mapping[str, Any], parent_name: str = "") -> dict[str, Any]:
    return {
        name: jax_param_types(part, f"{parent_name}.{name}")
        if isinstance(part, Mapping)
        else parameter_types.by_name(f"{parent_name}.{name}")
        for name, part in param_shapes.items()
    }
