"""Every private name of PyTorch's that timetrial uses, each with why no public one will do.

When a new release of PyTorch breaks something, look here first.
"""

import contextlib
import functools
import importlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as _all_modules
from torch.utils import _python_dispatch, _pytree

from timetrial.common import patching

# The documented way to see operators as they run, backward ones included, has a private home.
DispatchMode = _python_dispatch.TorchDispatchMode
without_dispatch_modes = _python_dispatch._disable_current_modes
# Nothing public steps out of all function modes, each of which costs more than a small operation.
without_function_modes = torch._C.DisableTorchFunction
# Libraries register their output classes with this, so it alone can map over them.
map_tensors = functools.partial(_pytree.tree_map_only, torch.Tensor)
tree_leaves = _pytree.tree_leaves
# Under torch.func a tensor has no memory to look into, and nothing public tells that one is in it.
functorch_is_active = torch._C._are_functorch_transforms_active
has_storage = torch._C._has_storage
# Zeros where all scores are -inf. SDPA's math kernel uses it, so the audit knows attention by it.
safe_softmax = torch.ops.aten._safe_softmax.default
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
# Hooks have no public listing.
GLOBAL_FORWARD_HOOKS = (_all_modules._global_forward_hooks, _all_modules._global_forward_pre_hooks)
# It doesn't hand itself to the active mode, which then sees the products inside it.
# `torch.overrides.redispatch_function` would do that too, but PyTorch 2.11 lacks it.
_attention = nn.functional.multi_head_attention_forward
multi_head_attention_in_parts = types.FunctionType(
    _attention.__code__,
    _attention.__globals__ | {"has_torch_function": lambda tensors: False},
    argdefs=_attention.__defaults__,
)


def apply(function: Any, *arguments: Any) -> Any:
    """`function.apply`, without its look at `forward`'s signature, which costs more than a small
    layer. So every argument must be given."""
    if torch.compiler.is_compiling() or functorch_is_active():
        return function.apply(*arguments)
    return super(torch.autograd.Function, function).apply(*arguments)


def count_forward_hooks(module: nn.Module) -> int:
    return len(module._forward_hooks) + len(module._forward_pre_hooks)


def is_persistent(module: nn.Module, buffer_name: str) -> bool:
    """`state_dict` would tell, but it runs hooks and a model may override it."""
    return buffer_name not in module._non_persistent_buffers_set


def call_uncompiled(module: nn.Module, *arguments: Any) -> Any:
    """With its hooks, which `forward` would leave out."""
    return module._call_impl(*arguments)


def wrap_recomputations(wrap: Callable[[Any], Any]) -> None:
    """From now on each checkpoint hands it the function that will compute the block again. The
    public `context_fn` is for the checkpoint's caller, which is a user's model."""
    frame = importlib.import_module("torch.utils.checkpoint")._CheckpointFrame
    stock = frame.__init__

    def init(self: Any, recompute_fn: Any, *rest: Any, **keywords: Any) -> None:
        stock(self, wrap(recompute_fn), *rest, **keywords)

    frame.__init__ = init


def wrap_backward(function: Any, wrap: Callable[[Any], Any]) -> None:
    """The same for an autograd function's backward pass, as its forward pass starts. `forward`
    may have no context to keep the result in, and the compiler would trace a wrapper of it."""
    node = function._backward_cls
    stock = node.__base__.apply
    node.__init__ = lambda self: setattr(self, "wrapped_apply", wrap(stock))
    node.apply = lambda self, *gradients: self.wrapped_apply(self, *gradients)


def around_backward_passes(decorator: Any) -> contextlib.AbstractContextManager[None]:
    """Both `backward` and `grad` end in this function, under whatever name they were imported."""
    run = vars(torch.autograd)["_engine_run_backward"]
    return patching.attributes(torch.autograd, _engine_run_backward=decorator(run))


def after_backward_pass(callback: Callable[[], None]) -> None:
    """Call it during the pass. No public hook runs once every gradient has been accumulated."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@functools.cache
def read_whole_values() -> None:
    """`item()` of a DTensor gives this rank's part of a sum or a norm, with no error. From now on
    it combines the ranks' parts, as every other operator does."""

    def read(operator: Any, args: Any, kwargs: Any) -> Any:
        return operator(args[0].full_tensor())

    dispatcher = importlib.import_module("torch.distributed.tensor").DTensor._op_dispatcher
    dispatcher._custom_op_handlers[READ_VALUE] = read


def without_rng_wrapper(func: Any, args: Any) -> tuple[Any, Any]:
    """In a compiled checkpoint, an operator that may draw, as attention may, is inside another."""
    if not func.__name__.endswith("_rng_state"):
        return func, args
    place = next(n for n, each in enumerate(args) if not torch.is_tensor(each))
    return args[place], args[place + 1 :]


def running_node() -> Any:
    """The one whose backward pass this is."""
    return torch._C._current_autograd_node()


def base_of(view: torch.Tensor) -> Any:
    return view._base


def storage_id(storage: torch.UntypedStorage) -> int:
    """A meta tensor has no address to tell its storage by."""
    return storage._cdata


def onednn_has_bf16() -> bool:
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


def onednn_has_fp16() -> bool:
    return torch.ops.mkldnn._is_mkldnn_fp16_supported()


def recurrent_layer_in_steps(name: str, is_packed: bool) -> Callable[..., Any]:
    """The library's kernel hides its matmuls. This form of it calls `F.linear` for each."""
    overloads = getattr(torch.ops.aten, name)
    table = importlib.import_module("torch._decomp").decomposition_table
    return table[overloads.data if is_packed else overloads.input]


def configure_compiler(split_for_ddp: bool) -> None:
    """`torch.compiler.config` lacks the first two settings."""
    # By default a backward pass is traced under the autocast that surrounds the compiled call,
    # also in the parts that turned it off.
    autograd: Any = importlib.import_module("torch._functorch.config")
    autograd.backward_pass_autocast = "off"
    config = importlib.import_module("torch._dynamo").config
    # One graph gives all its gradients at its end, so no exchange could overlap with it.
    config.optimize_ddp = split_for_ddp
    # Each shape and precision is a graph of its own, and past the limit a block runs eagerly.
    config.recompile_limit = 64
    if torch.__version__ < "2.13":
        _leave_foreign_functions_uncompiled()


@functools.cache
def _leave_foreign_functions_uncompiled() -> None:
    """PyTorch 2.11 compiles an `autograd.Function` to a gradient of zero if its last operation is
    in place or does nothing. timetrial's own end otherwise, and the graph breaks at all others."""
    variable = importlib.import_module("torch._dynamo.variables.misc").AutogradFunctionVariable
    stock = variable.call_apply

    def call_apply(self: Any, *arguments: Any) -> Any:
        if not self.fn_cls.__module__.startswith("timetrial.workloads."):
            raise importlib.import_module("torch._dynamo.exc").Unsupported("autograd.Function")
        return stock(self, *arguments)

    variable.call_apply = call_apply


@contextlib.contextmanager
def around_compiling(start: Callable[[Any], None], end: Callable[[Any], None]) -> Iterator[None]:
    """Nothing public tells when the compiler is at work."""
    handler = importlib.import_module("torch._dynamo").callback_handler
    handler.register_start_callback(start)
    handler.register_end_callback(end)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # A plug-in has reset the compiler.
            handler.remove_start_callback(start)
            handler.remove_end_callback(end)


# What follows lets `plan` take the meta device for GPUs, which PyTorch has no public way to say.

COPY_TO = torch.ops.aten._to_copy.default
READ_VALUE = torch.ops.aten._local_scalar_dense.default
FLASH_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention
EFFICIENT_ATTENTION = torch.ops.aten._scaled_dot_product_efficient_attention


def optimizers_as_on_a_gpu() -> contextlib.AbstractContextManager[None]:
    """There they work on all parameters at once, with temporaries of that size."""
    return patching.attributes(
        importlib.import_module("torch.optim.optimizer"),
        _get_foreach_kernels_supported_devices=lambda: ["meta"],
        _get_fused_kernels_supported_devices=lambda: ["meta"],
    )


@contextlib.contextmanager
def composites_as_on_a_gpu() -> Iterator[None]:
    """An operator that is made of others, such as `nll_loss`, may also have a meta kernel of its
    own. The compiler would trace that one, which has no gradient."""
    keys, tables = torch._C.DispatchKey, importlib.import_module("torch._decomp")
    kernels = {
        op: op.py_kernels.pop(keys.Meta)
        for table in tables.global_decomposition_table.values()
        for op in table
        if keys.Meta in op.py_kernels
        and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")
    }
    for op in kernels:
        op._dispatch_cache.clear()
    try:
        yield
    finally:
        for op, kernel in kernels.items():
            op.py_impl(keys.Meta)(kernel)


@contextlib.contextmanager
def fsdp_as_on_a_gpu() -> Iterator[None]:
    """FSDP2 asks a device for its streams and its index, and refuses to train meta parameters."""
    package = "torch.distributed.fsdp._fully_shard"
    setup = importlib.import_module(f"{package}._fully_shard")
    group = importlib.import_module(f"{package}._fsdp_param_group").FSDPParamGroup
    vars(torch)["meta"] = torch.cpu
    with (
        contextlib.ExitStack() as stack,
        patching.attributes(setup, _get_device_from_mesh=lambda mesh: torch.device("meta")),
        patching.attributes(group, _validate_no_meta_params=lambda self: None),
    ):
        stack.callback(vars(torch).pop, "meta")
        yield


def store_without_peers() -> Any:
    """Importing it also registers the process group `fake`."""
    return importlib.import_module("torch.testing._internal.distributed.fake_pg").FakeStore()


def backend_like_inductor(compiler: Callable[..., Any]) -> Any:
    """One that saves the same tensors for the backward pass, and hands its graphs to `compiler`."""
    from functorch.compile import min_cut_rematerialization_partition
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor.decomposition import select_decomp_table

    def partition(*args: Any, **kwargs: Any) -> Any:
        return min_cut_rematerialization_partition(*args, compiler="inductor", **kwargs)

    return aot_autograd(
        fw_compiler=compiler, decompositions=select_decomp_table(), partition_fn=partition
    )
