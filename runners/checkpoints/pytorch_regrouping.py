"""Regroups the files of `pytorch_files`.

Ranks differ by design in FSDP's shards, in the rows of a batch, in running statistics, and in
gradients that they haven't exchanged yet.
"""

import collections
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.fsdp import FSDPModule

from timetrial.runners.checkpoints import names, pytorch_files, regrouping
from timetrial.runners.checkpoints.codec import Node
from timetrial.runners.checkpoints.pytorch_files import WEIGHTS, WEIGHTS_SHARD, from_bytes, to_bytes
from timetrial.runners.checkpoints.regrouping import Files, Move, Part, Unmovable
from timetrial.workloads.pytorch import modules, shards

_GRADIENT = re.compile(r"framework\['attributes'\].*\['grad'\]")
_DDP = names.name_of(torch.nn.parallel.DistributedDataParallel)
_LAST_KEY = re.compile(r"(\._buffers)?\['(?:module\.)?([^']*)'\]$")


class _Piece(NamedTuple):
    """The new rank's part of a tensor that is split along an axis."""

    values: torch.Tensor
    axis: int
    whole_shape: list[int]


class Regrouper(regrouping.Regrouper):
    def __init__(self, move: Move, params: torch.nn.Module, is_fsdp: bool) -> None:
        model = modules.unwrap(params)
        self._move, self._parameters = move, dict(model.named_parameters())
        self._is_sharded = shards.mesh_of(model) is not None
        if self._is_sharded and not is_fsdp:
            raise Unmovable("the plug-in has sharded the model itself")
        own_class = next(cls for cls in type(model).__mro__ if not issubclass(cls, FSDPModule))
        self._class_name = names.name_of(own_class)
        self._by_stored_name = pytorch_files.by_stored_name(model)
        self._statistics = modules.statistics(model).keys()
        self._shapes = {tuple(p.shape) for p in self._parameters.values() if p.ndim}
        self._pieces: dict[str, _Piece] = {}
        #: The first rank's: its weights, its list of storages, and its tensors' nodes by path.
        self._weights: dict[str, torch.Tensor] = {}
        self._first_stored: list[torch.Tensor] | None = None
        self._parts: dict[str, Part] = {}
        #: The sum of the other ranks' gradients less the first's, where they differ.
        self._gradient_gaps: dict[str, torch.Tensor] = {}

    def check(self, tree: Mapping[str, Node]) -> None:
        """A copy of the model would come back as it was: on several ranks, perhaps without DDP."""
        was_alone, is_alone = self._move.old.processes == 1, self._move.new.processes == 1
        unfit = _DDP if is_alone else self._class_name if was_alone else None
        for path, node, _ in regrouping.parts(tree):
            if not isinstance(node, dict) or node["kind"] != "object":
                continue
            if path == "framework['params']":
                raise Unmovable("the plug-in has put a copy or a wrapper in the model's place")
            if node["type"] == unfit and "origin" not in node:  # The outline has the others.
                raise Unmovable(
                    f"{path} is a copy of the model as it was wrapped for {self._move.old}"
                )

    def open(self, old_rank: int, files: Files) -> dict[str, str]:
        self._old_rank, self._stored = old_rank, from_bytes(files["arrays.pt"])
        self._was_sharded = WEIGHTS_SHARD in files
        if self._first_stored is None:
            self._first_stored = self._stored
        digests = {}
        for name, values in from_bytes(files.get(WEIGHTS_SHARD) or files[WEIGHTS]).items():
            path = f"the parameter {name}"
            if values.ndim and (self._was_sharded or self._is_sharded):
                shape = list(self._by_stored_name[name].shape)
                self._weights[name] = self._collect(path, values, 0, shape, self._is_sharded)
            else:
                self._weights.setdefault(name, values)
                digests[path] = _digest(values)
        buffers = from_bytes(files["buffers.pt"]) if "buffers.pt" in files else {}
        return digests | {
            f"the buffer {name}": _digest(values)
            for name, values in buffers.items()
            if name not in self._statistics
        }

    def take(self, part: Part) -> str:
        path, node, _ = part
        if path not in self._parts and self._stored is self._first_stored:
            self._parts[path] = part
        if "wrapper" in node:
            if node["wrapper"].endswith(":DTensor"):
                raise Unmovable(f"{path} is a DTensor that isn't split as the parameters are")
            inner = node["inner"].items()
            return json.dumps([self.take(Part(f"{path}.{k}", v, False)) for k, v in inner])
        if "whole" in node:
            whole = self._stored[node["whole"]]
            return (
                ""
                if whole.is_meta
                else _digest(whole.dequantize() if whole.is_quantized else whole.to_dense())
            )
        own = node.get("local", node)
        if not isinstance(own.get("storage"), int):  # A device, a dtype, or a view of the model.
            return "" if self._views_split_parameter(part) else json.dumps(node)
        values = _view(self._stored, own)
        if self._is_statistic(path):
            return ""
        if node.get("split") is not None:
            self._collect(path, values, node["split"], node["shape"][0], self._is_sharded)
        elif part.is_in_batch and values.shape[:1] == (self._old_rows,):
            self._collect(path, values, 0, [self._move.batch_size, *values.shape[1:]], True)
        elif self._is_sharded and not self._was_sharded and values.shape in self._shapes:
            self._collect(path, values, 0, list(values.shape), True)
        elif _GRADIENT.fullmatch(path):
            self._add_gradient(path, values)
        else:
            return _digest(values)
        return ""

    def stored_bytes(self, node: Node) -> bytes:
        return self._stored[node].numpy().tobytes()

    def finish(self, files: Files) -> Files:
        stored = self._first_stored or []
        for path, gap in self._gradient_gaps.items():  # The ranks' mean, as DDP would have taken.
            _view(stored, self._parts[path].node).add_(gap / self._move.old.processes)
        users = collections.defaultdict(list)
        for part in self._parts.values():
            users[part.node.get("local", part.node).get("storage")].append(part)
        for place, parts in users.items():
            if isinstance(place, int) and all(part.path in self._pieces for part in parts):
                stored[place] = torch.empty(0)
            written = [p.path for p in parts if not (p.is_in_batch or _GRADIENT.fullmatch(p.path))]
            if isinstance(place, int) and len(written) > 1 and self._pieces.keys() & written:
                raise Unmovable(f"{written[0]} is split, and shares its memory with {written[1]}")
        for part in self._parts.values():
            self._rewrite(part, stored)
        weights_file = WEIGHTS_SHARD if self._is_sharded else WEIGHTS
        kept = {name: files[name] for name in files if name not in (WEIGHTS, WEIGHTS_SHARD)}
        return kept | {weights_file: to_bytes(self._weights), "arrays.pt": to_bytes(stored)}

    @property
    def _old_rows(self) -> int:
        return self._move.batch_size // self._move.old.processes

    def _is_statistic(self, path: str) -> bool:
        """Whether it is kept under a running statistic's name, as in a copy of the model."""
        if not (match := _LAST_KEY.search(path)):
            return False
        names = {name.rpartition(".")[2] if match[1] else name for name in self._statistics}
        return match[2] in names

    def _views_split_parameter(self, part: Part) -> bool:
        """Refuses any view of one but the whole of it."""
        node = part.node
        p = self._parameters.get(node.get("local", node).get("storage"))
        if p is None or not p.ndim or not (self._was_sharded or self._is_sharded):
            return False
        geometry = node.get("shape") if self._was_sharded else node["geometry"][1:]
        if geometry != [list(p.shape), _strides(p.shape)]:
            raise Unmovable(f"{part.path} is a view of a part of a parameter")
        return True

    def _collect(
        self, path: str, values: torch.Tensor, axis: int, shape: list[int], is_split: bool
    ) -> torch.Tensor:
        """Adds the open rank's part to the new rank's, which is the whole unless `is_split`."""
        move, length = self._move, shape[axis]
        wanted = shards.span(length, move.rank, move.new.processes) if is_split else range(length)
        if path not in self._pieces:
            empty = values.new_empty((*shape[:axis], len(wanted), *shape[axis + 1 :]))
            self._pieces[path] = _Piece(empty, axis, shape)
        held = shards.span(length, self._old_rank, move.old.processes)
        to, at = ([span.start * (n == axis) for n in range(len(shape))] for span in (wanted, held))
        regrouping.copy_overlap(self._pieces[path].values, to, values, at)
        return self._pieces[path].values

    def _add_gradient(self, path: str, values: torch.Tensor) -> None:
        if path not in self._parts:
            raise Unmovable.differing(path)
        first = _view(self._first_stored or [], self._parts[path].node)
        if not values.equal(first):
            self._gradient_gaps[path] = values - first + self._gradient_gaps.get(path, 0)

    def _rewrite(self, part: Part, stored: list[torch.Tensor]) -> None:
        node = part.node
        own = dict(node.get("local", node))
        if piece := self._pieces.get(part.path):
            shape, axis, whole = piece.values.shape, piece.axis, piece.whole_shape
            stored.append(piece.values.reshape(-1).view(torch.uint8))
            own["storage"] = len(stored) - 1
        elif self._views_split_parameter(part):
            p = self._parameters[own["storage"]]
            shape, axis, whole = shards.local(p).shape, 0, list(p.shape)
        else:
            if "split" in node and not self._is_sharded:
                _replace(node, own | _flags(node))
            return
        own["geometry"] = [0, list(shape), _strides(shape)]
        if self._is_sharded and ("split" in node or not part.is_in_batch):
            own |= {"requires_grad": False, "is_parameter": False}
            own = {"split": axis, "shape": [whole, _strides(whole)], "local": own}
        _replace(node, own | _flags(node))


def _view(stored: list[torch.Tensor], node: Node) -> torch.Tensor:
    tensor = torch.empty(0, dtype=getattr(torch, node["dtype"]))
    return tensor.set_(stored[node["storage"]].untyped_storage(), *node["geometry"])


def _digest(values: torch.Tensor) -> str:
    content = values.contiguous().reshape(-1).view(torch.uint8).numpy()
    return f"{values.dtype} {list(values.shape)} {regrouping.digest(content)}"


def _strides(shape: Any) -> list[int]:
    return list(torch.empty(shape, device="meta").stride())


def _flags(node: Node) -> dict[str, bool]:
    return {key: node[key] for key in ("requires_grad", "is_parameter", "on_host")}


def _replace(node: Node, new: Node) -> None:
    node.clear()
    node.update(new)
