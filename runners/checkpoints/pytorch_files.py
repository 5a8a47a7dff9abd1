"""One PyTorch rank's checkpoint files, both written by `torch.save`.

`weights.pt` is the model's state dict, under its bare names.
"""

import io
import json
from typing import Any

import numpy as np
import torch

from timetrial.runners.checkpoints.decoding import Decoder
from timetrial.runners.checkpoints.encoding import Arrays, Encoder, Node
from timetrial.workloads.lm.pytorch.workload import unwrap


def dump(params: torch.nn.Module, state: dict[str, Any], known: dict[str, Any]) -> dict[str, bytes]:
    model = unwrap(params)
    arrays = _Tensors(model, [])
    encoder = Encoder(arrays, known | _parts(params))
    state = state | {"pytorch": _runtime_state(model)}
    tree = {name: encoder.encode(value, name) for name, value in state.items()}
    return {
        "weights.pt": _to_bytes(model.state_dict()),
        "state.pt": _to_bytes({"tree": json.dumps(tree), "arrays": arrays.stored}),
    }


def load(
    files: dict[str, bytes], params: torch.nn.Module, fresh: dict[str, Any], known: dict[str, Any]
) -> tuple[torch.nn.Module, dict[str, Any]]:
    model = unwrap(params)
    device = model.out_norm.weight.device
    weights = _from_bytes(files["weights.pt"], device)
    for name, parameter in model.named_parameters():
        if parameter.dtype != weights[name].dtype:
            parameter.data = weights[name]
        parameter.detach().copy_(weights[name])
    saved = _from_bytes(files["state.pt"], device)
    decoder = Decoder(_Tensors(model, saved["arrays"]), known | _parts(params))
    state = {
        name: decoder.decode(node, fresh.get(name), name)
        for name, node in json.loads(saved["tree"]).items()
    }
    _set_runtime_state(model, state.pop("pytorch"))
    return params, state


def read_weights(files_by_rank: list[dict[str, bytes]]) -> dict[str, np.ndarray]:
    """Rank 0's weights in fp32, under their PyTorch names."""
    weights = _from_bytes(files_by_rank[0]["weights.pt"], torch.device("cpu"))
    return {name: w.float().numpy() for name, w in weights.items() if name != "lm_head.weight"}


def _parts(params: torch.nn.Module) -> dict[str, Any]:
    """What a plug-in's state may refer to without owning it."""
    model = unwrap(params)
    named = [*model.named_modules(), *model.named_parameters()]
    return {f"model.{name}": part for name, part in named} | {"params": params}


def _runtime_state(model: torch.nn.Module) -> dict[str, Any]:
    on_gpu = next(model.parameters()).is_cuda
    return {
        "cpu_rng": torch.get_rng_state(),
        "gpu_rng": torch.cuda.get_rng_state() if on_gpu else None,
        # A plug-in may accumulate gradients over steps, or freeze a layer.
        "gradients": [(p.grad, p.requires_grad) for p in model.parameters()],
    }


def _set_runtime_state(model: torch.nn.Module, state: dict[str, Any]) -> None:
    torch.set_rng_state(state["cpu_rng"])
    if state["gpu_rng"] is not None:
        torch.cuda.set_rng_state(state["gpu_rng"])
    for parameter, (gradient, trains) in zip(model.parameters(), state["gradients"], strict=True):
        parameter.requires_grad_(trains).grad = gradient


def _to_bytes(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def _from_bytes(content: bytes, device: torch.device) -> Any:
    def place(storage: Any, location: str) -> Any:
        """What a plug-in kept on the host stays there."""
        return storage if location == "cpu" or device.type == "cpu" else storage.to(device=device)

    return torch.load(io.BytesIO(content), map_location=place, weights_only=True)


class _Tensors(Arrays):
    """`torch.save` keeps the views among stored tensors. Views of a parameter are noted here."""

    def __init__(self, model: torch.nn.Module, stored: list[torch.Tensor]) -> None:
        self.stored = stored
        self._parameters = dict(model.named_parameters())
        self._owners = {_storage(p): name for name, p in self._parameters.items()}

    def is_array(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def put(self, array: torch.Tensor) -> Node:
        node: Node = {
            "requires_grad": array.requires_grad and array.is_leaf,
            "is_parameter": isinstance(array, torch.nn.Parameter),
        }
        if owner := self._owners.get(_storage(array)):
            geometry = [list(array.shape), list(array.stride()), array.storage_offset()]
            return node | {"view_of": owner, "geometry": geometry}
        self.stored.append(array.detach())
        return node | {"index": len(self.stored) - 1}

    def get(self, node: Node, fresh: Any) -> torch.Tensor:
        if "view_of" in node:
            tensor = self._parameters[node["view_of"]].detach().as_strided(*node["geometry"])
        else:
            tensor = self.stored[node["index"]]
        if isinstance(fresh, torch.Tensor) and fresh.is_leaf and _kind(fresh) == _kind(tensor):
            fresh.data = tensor  # The same object still, for whatever else holds it.
            tensor = fresh
        elif node["is_parameter"]:
            return torch.nn.Parameter(tensor, node["requires_grad"])
        return tensor.requires_grad_(node["requires_grad"])

    def put_bytes(self, content: bytes) -> Node:
        return self.put(torch.frombuffer(bytearray(content), dtype=torch.uint8))

    def get_bytes(self, node: Node) -> bytes:
        return self.stored[node["index"]].numpy().tobytes()


def _kind(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.device, tensor.layout


def _storage(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    if tensor.layout != torch.strided:
        return None
    return tensor.device, tensor.dtype, tensor.untyped_storage().data_ptr()
