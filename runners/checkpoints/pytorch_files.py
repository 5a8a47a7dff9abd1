"""One PyTorch rank's weights and tensors, in files that `torch.save` writes.

`weights.pt` and, if the model has buffers, `buffers.pt` are its state dict, under its bare names.
They are apart since only the buffers differ between ranks. `arrays.pt` is a list that holds the
bytes of each storage once, so views stay views, also those of another dtype. Under FSDP,
`weights.shard.pt` takes the place of `weights.pt`, with this rank's rows of each parameter.
"""

import base64
import io
import pickle
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from timetrial.runners.checkpoints import codec, names
from timetrial.runners.checkpoints.codec import Node
from timetrial.workloads.pytorch import modules, shards
from timetrial.workloads.pytorch.modules import unwrap

WEIGHTS, WEIGHTS_SHARD = "weights.pt", "weights.shard.pt"
#: What PyTorch hangs on a tensor for its own use.
_LIBRARY_ATTRIBUTES = ("_dynamo", "_fsdp", "_is_param")


def read_weights(files_by_rank: list[dict[str, bytes]]) -> dict[str, np.ndarray]:
    """In fp32, under their PyTorch names: rank 0's, or under FSDP the rows of all ranks."""
    if WEIGHTS in files_by_rank[0]:
        weights = from_bytes(files_by_rank[0][WEIGHTS])
    else:
        parts = [from_bytes(files[WEIGHTS_SHARD]) for files in files_by_rank]
        weights = {
            name: torch.cat([part[name] for part in parts]) if first.ndim else first
            for name, first in parts[0].items()
        }
    return {name: w.float().numpy() for name, w in weights.items()}


class Codec(codec.Codec):
    """`first` is what `init_model_fn` returned. A plug-in may since have swapped it for a copy."""

    def __init__(self, first: torch.nn.Module) -> None:
        self._first, self._model = first, unwrap(first)
        self._parameters = dict(self._model.named_parameters())
        self._device = next(self._model.parameters()).device
        self._mesh = shards.mesh_of(self._model)
        self._weights_file = WEIGHTS if self._mesh is None else WEIGHTS_SHARD
        self._weights: dict[str, torch.Tensor] = {}
        self._buffers: dict[str, torch.Tensor] = {}
        self._stored: list[torch.Tensor] = []
        # The storages are kept too, so that no address is reused.
        self._places: dict[Any, tuple[int | str, torch.UntypedStorage]] = {}

    def known(self) -> dict[str, Any]:
        buffers = modules.buffers(self._model).items()
        parts = [*self._model.named_modules(), *self._parameters.items(), *buffers]
        return {f"model.{name}": part for name, part in parts} | {"params": self._first}

    def is_array(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor | torch.device | torch.dtype)

    def attributes(self, array: Any) -> dict[str, Any]:
        """A plug-in may accumulate a gradient over steps, or hang its state on a tensor."""
        if not torch.is_tensor(array) or (_is_wrapper(array) and not self._is_on_mesh(array)):
            return {}
        found = {k: v for k, v in vars(array).items() if not k.startswith(_LIBRARY_ATTRIBUTES)}
        return found | ({"grad": array.grad} if array.is_leaf and array.grad is not None else {})

    def _is_on_mesh(self, array: Any) -> bool:
        """Whether it is split or replicated among the ranks that the model is split among."""
        is_own = isinstance(array, DTensor) and array.device_mesh == self._mesh
        return is_own and [*map(type, array.placements)] in ([Shard], [Replicate])

    def sample(self, array: Any) -> np.ndarray:
        while _is_wrapper(array):
            array = next(iter(_flatten(array)[0].values()))
        is_dense = torch.is_tensor(array) and array.layout == torch.strided
        if not is_dense or array.is_meta or array.is_quantized:
            return np.zeros(0, np.float32)
        picked = array.detach().reshape(-1)[:: 1 + array.numel() // codec.SAMPLE_SIZE]
        return (picked.abs() if picked.is_complex() else picked).float().cpu().numpy()

    def whole_digest(self, array: Any, has_device_axis: bool) -> str | None:
        return "" if shards.is_sharded(array) else super().whole_digest(array, has_device_axis)

    def held_bytes(self, arrays: list[Any], params: torch.nn.Module) -> int:
        weights = {each for p in params.parameters() for each in _addresses(p)}
        held = {each for array in filter(torch.is_tensor, arrays) for each in _addresses(array)}
        return sum(size for _, _, size in held - weights)

    def data_addresses(self) -> dict[str, int]:
        return {name: p.data_ptr() for name, p in self._parameters.items() if not _is_wrapper(p)}

    def copied_by_loading(self, target: Any) -> set[str]:
        return {"state", "param_groups"} if isinstance(target, torch.optim.Optimizer) else set()

    def begin_save(self, params: torch.nn.Module) -> Any:
        model = unwrap(params)
        copies = {id(p): shards.local(p).to("cpu", copy=True) for p in model.parameters()}
        self._weights = {name: copies[id(p)] for name, p in by_stored_name(model).items()}
        moved = {}
        for name, p in self._parameters.items():
            if model is self._model and (self._is_on_mesh(p) or _fills_storage(p)):
                own = shards.local(p)
                self._places[_address(own)] = (name, own.untyped_storage())
            else:  # As in a plug-in's flat buffer.
                moved[name] = p.detach()
        for name, buffer in modules.buffers(self._model).items():
            self._buffers[name] = buffer.detach().to("cpu", copy=True)
            if _fills_storage(buffer):
                self._places[_address(buffer)] = (name, buffer.untyped_storage())
        on_gpu = self._device.type == "cuda"
        return {
            "cpu_rng": torch.get_rng_state().numpy(),
            "gpu_rng": torch.cuda.get_rng_state().numpy() if on_gpu else None,
            "params": self._first if model is self._model else params,
            "moved": moved,
            "attributes": {
                name: {"requires_grad": p.requires_grad, "grad": None} | self.attributes(p)
                for name, p in self._parameters.items()
            },
        }

    def put(self, array: Any) -> Node:
        if isinstance(array, torch.dtype):
            return {"dtype": str(array).removeprefix("torch.")}
        if isinstance(array, torch.device):  # Another launch may give this rank another GPU.
            return {"device": "own" if array == self._device else str(array)}
        node: Node = {
            "requires_grad": array.requires_grad and array.is_leaf,
            "is_parameter": isinstance(array, torch.nn.Parameter),
            "on_host": array.is_cpu,
        }
        if self._is_on_mesh(array):
            return node | {
                "split": getattr(array.placements[0], "dim", None),
                "shape": [list(array.shape), list(array.stride())],
                "local": self.put(shards.local(array)),
            }
        if _is_wrapper(array):
            inner, context = _flatten(array)
            return node | {
                "wrapper": names.name_of(type(array)),
                "inner": {name: self.put(part) for name, part in inner.items()},
                "context": base64.b64encode(pickle.dumps(context)).decode(),
                "geometry": [list(array.shape), list(array.stride())],
            }
        tensor = array.detach().resolve_conj().resolve_neg()
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
            return node | {"whole": self._store(tensor if tensor.is_meta else tensor.cpu())}
        return node | {
            "storage": self._place(tensor),
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "geometry": [tensor.storage_offset(), list(tensor.shape), list(tensor.stride())],
            "pinned": self._device.type == "cuda" and tensor.is_pinned(),
        }

    def put_bytes(self, content: bytes) -> Node:
        return self._store(torch.frombuffer(bytearray(content), dtype=torch.uint8))

    def end_save(self) -> dict[str, bytes]:
        files = {self._weights_file: to_bytes(self._weights), "arrays.pt": to_bytes(self._stored)}
        return files | ({"buffers.pt": to_bytes(self._buffers)} if self._buffers else {})

    def begin_load(self, files: dict[str, bytes]) -> None:
        weights = from_bytes(files.get(WEIGHTS_SHARD) or files[WEIGHTS])
        self._stored = from_bytes(files["arrays.pt"])
        stored = {id(p): name for name, p in reversed(by_stored_name(self._model).items())}
        for name, p in self._parameters.items():
            values = shards.local(weights[stored[id(p)]])
            if self._mesh is None and (
                p.dtype != values.dtype or p.nbytes != p.untyped_storage().nbytes()
            ):
                p.data = torch.empty_like(values, device=p.device)
            self._places[name] = (name, shards.local(p).copy_(values).untyped_storage())
        for name, saved in (
            from_bytes(files["buffers.pt"]) if "buffers.pt" in files else {}
        ).items():
            self._places[name] = (name, self._load_buffer(name, saved).untyped_storage())

    def _load_buffer(self, name: str, saved: torch.Tensor) -> torch.Tensor:
        """Into the same object, for whatever else holds it. Training may have reshaped it."""
        path, _, own = name.rpartition(".")
        module, saved = self._model.get_submodule(path), saved.to(self._device, copy=True)
        if (buffer := getattr(module, own, None)) is None:
            module.register_buffer(own, buffer := saved)
        buffer.data = saved
        return buffer

    def get(self, node: Node, fresh: Any) -> Any:
        if "device" in node:
            return self._device if node["device"] == "own" else torch.device(node["device"])
        if "requires_grad" not in node:
            return getattr(torch, node["dtype"])
        if "split" in node:
            return self._get_on_mesh(node, fresh)
        if "wrapper" in node:
            return self._get_wrapper(node, fresh)
        device = torch.device("cpu") if node["on_host"] else self._device
        if "whole" in node:
            tensor = self._stored[node["whole"]]
            tensor = tensor if tensor.is_meta else tensor.to(device)
        else:
            tensor = torch.empty(0, dtype=getattr(torch, node["dtype"]), device=device)
            tensor.set_(self._storage(node, device), *node["geometry"])
        is_alike = (
            torch.is_tensor(fresh) and not _is_wrapper(fresh) and fresh.layout == tensor.layout
        )
        if is_alike and fresh.is_leaf:
            fresh.data = tensor  # The same object still, for whatever else holds it.
            tensor = fresh
        elif node["is_parameter"]:
            return torch.nn.Parameter(tensor, node["requires_grad"])
        return tensor.requires_grad_(node["requires_grad"])

    def get_bytes(self, node: Node) -> bytes:
        return self._stored[node].numpy().tobytes()

    def end_load(self, runtime: Any) -> torch.nn.Module:
        torch.set_rng_state(torch.from_numpy(runtime["cpu_rng"]))
        if runtime["gpu_rng"] is not None:
            torch.cuda.set_rng_state(torch.from_numpy(runtime["gpu_rng"]))
        for name, p in self._parameters.items():
            if name in runtime["moved"]:
                p.data = runtime["moved"][name]
            for attribute, value in runtime["attributes"][name].items():
                setattr(p, attribute, value)
        return runtime["params"]

    def _store(self, tensor: torch.Tensor) -> int:
        self._stored.append(tensor)
        return len(self._stored) - 1

    def _place(self, tensor: torch.Tensor) -> int | str:
        """Where the tensor's storage is kept: an index in the list, or a parameter's name."""
        storage = tensor.untyped_storage()
        if _address(tensor) not in self._places or not storage.nbytes():
            content = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            self._places[_address(tensor)] = (self._store(content.cpu()), storage)
        return self._places[_address(tensor)][0]

    def _storage(self, node: Node, device: torch.device) -> torch.UntypedStorage:
        if (place := node["storage"]) not in self._places:
            content, self._stored[place] = self._stored[place], torch.empty(0)
            # A copy, since what torch.load returns can't be resized.
            content = content.pin_memory() if node["pinned"] else content.to(device, copy=True)
            self._places[place] = (place, content.untyped_storage())
        return self._places[place][1]

    def _get_on_mesh(self, node: Node, fresh: Any) -> torch.Tensor:
        placement = Replicate() if node["split"] is None else Shard(node["split"])
        shape, stride = node["shape"]
        if self._is_on_mesh(fresh) and (fresh.placements[0], [*fresh.shape]) == (placement, shape):
            (inner,) = _flatten(fresh)[0].values()
            if str(inner.dtype) == f"torch.{node['local']['dtype']}":
                self.get(node["local"], inner)
                return fresh
        own, geometry = (
            self.get(node["local"], None),
            {"shape": torch.Size(shape), "stride": tuple(stride)},
        )
        tensor = DTensor.from_local(own, self._mesh, [placement], **geometry)  # type: ignore[arg-type]
        if node["is_parameter"]:
            return torch.nn.Parameter(tensor, node["requires_grad"])
        return tensor.requires_grad_(node["requires_grad"])

    def _get_wrapper(self, node: Node, fresh: Any) -> torch.Tensor:
        old = _flatten(fresh)[0] if _is_wrapper(fresh) else {}
        inner = {name: self.get(part, old.get(name)) for name, part in node["inner"].items()}
        if old and all(inner[name] is old.get(name) for name in inner):
            return fresh
        others, context = pickle.loads(base64.b64decode(node["context"]))
        shape, stride = node["geometry"]
        rebuild = names.look_up(node["wrapper"]).__tensor_unflatten__
        return rebuild(inner | others, context, torch.Size(shape), tuple(stride))


def by_stored_name(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Its parameters, which a state dict may rename, as `checkpoint_wrapper`'s does, or lack."""
    own = {id(p): (name, p) for name, p in model.named_parameters()}
    named = {name: p for name, p in model.state_dict(keep_vars=True).items() if id(p) in own}
    listed = set(map(id, named.values()))
    return named | dict(pair for key, pair in own.items() if key not in listed)


def _is_wrapper(tensor: Any) -> bool:
    """Such as a DTensor, whose numbers are in plain tensors inside it."""
    return hasattr(type(tensor), "__tensor_flatten__")


def _flatten(wrapper: Any) -> tuple[dict[str, torch.Tensor], Any]:
    """The inner tensors, and all else that it takes to make the wrapper again."""
    if hasattr(wrapper, "trigger_wait"):  # The result of a collective that may still be running.
        wrapper.trigger_wait()
    attributes, context = wrapper.__tensor_flatten__()
    others = {name: getattr(wrapper, name) for name in attributes}
    inner = {name: others.pop(name) for name in attributes if torch.is_tensor(others[name])}
    return inner, (others, context)


def _fills_storage(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def _address(tensor: torch.Tensor) -> tuple[Any, ...]:
    storage = tensor.untyped_storage()
    return tensor.device, storage.data_ptr(), storage.nbytes()


def _addresses(tensor: torch.Tensor) -> list[tuple[Any, ...]]:
    if _is_wrapper(tensor):
        return [each for inner in _flatten(tensor)[0].values() for each in _addresses(inner)]
    return [_address(tensor)] if tensor.layout == torch.strided and not tensor.is_meta else []


def to_bytes(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def from_bytes(content: bytes) -> Any:
    return torch.load(io.BytesIO(content), weights_only=True)
