"""Adds up the memory that live meta tensors would take, also inside compiled code."""

import contextlib
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch.distributed.tensor import DTensor

from timetrial.common import patching
from timetrial.workloads.pytorch import internals

_aten = torch.ops.aten
_FUSED_TAGS = {torch.Tag.pointwise, torch.Tag.reduction}
_ALSO_FUSED = {
    *(_aten.cat, _aten.constant_pad_nd, _aten.gather, _aten.full, _aten.scalar_tensor),
    *(_aten.slice_scatter, _aten.select_scatter, torch.ops.prims.convert_element_type),
}


class Meter(internals.DispatchMode):
    """While it is entered, it sees every tensor that an operator makes."""

    def __init__(self) -> None:
        super().__init__()
        self.live_bytes = self.peak_bytes = 0
        #: Whether something asked for a tensor's numbers, and was given ones.
        self.has_faked_values = False
        #: The bytes of each live storage.
        self._counted: dict[int, int] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:  # It calls the operator on this rank's shards, which come here.
            return NotImplemented
        kwargs = kwargs or {}
        if args and _is_meta(x := args[0]):
            to_host = func is internals.COPY_TO and str(kwargs.get("device")) == "cpu"
            if to_host or func is internals.READ_VALUE:
                self.has_faked_values = True
                ones = torch.ones((), dtype=kwargs.get("dtype") or x.dtype, device="cpu")
                return ones.expand(x.shape).clone() if to_host else ones.item()
        return self._count(func(*args, **kwargs))

    @contextlib.contextmanager
    def compiling(self, enabled: bool) -> Iterator[None]:
        """`torch.compile` then saves the tensors that Inductor would, and makes no code."""

        def compiler(graph: torch.fx.GraphModule, inputs: Any) -> Callable[..., Any]:
            return make_boxed_func(lambda *args: _Fusing(graph, self._count).run(*args))

        backend = internals.backend_like_inductor(compiler)
        stance = {"force_backend": backend} if enabled else {"stance": "force_eager"}
        torch.compiler.reset()
        try:
            with torch.compiler.set_stance(**stance):
                yield
        finally:
            torch.compiler.reset()

    def following_resizes(self) -> contextlib.AbstractContextManager[None]:
        """FSDP frees gathered weights by resizing their storage, which is no operator."""
        stock = torch.UntypedStorage.resize_

        def resize(storage: torch.UntypedStorage, size: int) -> Any:
            if (identity := internals.storage_id(storage)) in self._counted:
                self._set_size(identity, size)
            return stock(storage, size)

        return patching.attributes(torch.UntypedStorage, resize_=resize)

    def _count(self, result: Any) -> Any:
        for tensor in filter(_is_meta, internals.tree_leaves(result)):
            storage = tensor.untyped_storage()
            if (identity := internals.storage_id(storage)) not in self._counted:
                self._set_size(identity, storage.nbytes())
                weakref.finalize(storage, self._free, identity)
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        return result

    def _set_size(self, identity: int, size: int) -> None:
        self.live_bytes += size - self._counted.get(identity, 0)
        self._counted[identity] = size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _free(self, identity: int) -> None:
        self.live_bytes -= self._counted.pop(identity)


class _Fusing(torch.fx.Interpreter):
    """Runs a graph. A result takes no memory if its maker and all its readers would be fused."""

    def __init__(self, graph: torch.fx.GraphModule, count: Callable[[Any], Any]) -> None:
        super().__init__(graph)
        self._count = count

    def run_node(self, n: torch.fx.Node) -> Any:
        with internals.without_dispatch_modes():
            result = super().run_node(n)
        is_written = n.op == "call_function" and not _is_view(n) and not _fuses(n)
        return self._count(result) if is_written or _is_read_whole(n) else result


def _is_read_whole(node: torch.fx.Node) -> bool:
    return any(_is_read_whole(user) if _is_view(user) else not _fuses(user) for user in node.users)


def _is_view(node: torch.fx.Node) -> bool:
    return node.target is operator.getitem or getattr(node.target, "is_view", False)


def _fuses(node: torch.fx.Node) -> bool:
    tags, family = getattr(node.target, "tags", ()), getattr(node.target, "overloadpacket", None)
    return bool(_FUSED_TAGS.intersection(tags)) or family in _ALSO_FUSED


def _is_meta(value: Any) -> bool:
    """Not a fake tensor of the compiler's."""
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and value.is_meta and value.layout == torch.strided
