"""What can be done to any model from outside: find it in a wrapper, and set its layers."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from timetrial.common import generators, patching
from timetrial.common.errors import UsageError
from timetrial.workloads import parameter_types
from timetrial.workloads.pytorch import internals

DROPOUTS = (
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
    *(nn.AlphaDropout, nn.FeatureAlphaDropout),
)
#: An attribute of the model, which its copies have too.
MARK = "is_workload_model"


@contextlib.contextmanager
def seeded_torch(seed: int, device: torch.device) -> Iterator[None]:
    """Borrows PyTorch's generators for the CPU and the device. Afterwards they are as before."""
    gpus = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    with contextlib.ExitStack() as stack:
        for generator in (torch.default_generator, *gpus):
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        yield


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """As `seeded_torch`, with Python's and NumPy's generators too."""
    with generators.seeded(seed), seeded_torch(seed, device):
        yield


def as_meta(model: nn.Module) -> nn.Module:
    """A copy on the meta device. `to` would untie tied weights."""
    copies: dict[int, Any] = {id(buffer): buffer.to("meta") for buffer in model.buffers()}
    copies |= {id(p): nn.Parameter(p.to("meta"), p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, copies)


def is_traced() -> bool:
    """Under `torch.compile` or `torch.func`, tensors have no memory to look into."""
    return torch.compiler.is_compiling() or internals.functorch_is_active()


def unwrap(params: nn.Module) -> Any:
    """The model inside DDP, `torch.compile` or an averaging wrapper."""
    modules = params.modules() if isinstance(params, nn.Module) else ()
    # Not getattr, which some wrappers pass on.
    models = [module for module in modules if MARK in vars(module) or hasattr(type(module), MARK)]
    if len(models) != 1:
        raise UsageError(
            f"the plug-in returned a {type(params).__name__} as the parameters. Return the "
            "workload's model, a copy of it, or a module that wraps exactly one."
        )
    return models[0]


def buffers(model: nn.Module, persistent: bool = True) -> dict[str, torch.Tensor]:
    """The persistent ones are part of what the model has learnt. The others are its tables."""
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if internals.is_persistent(module, name) == persistent
    }


def statistics(model: nn.Module) -> dict[str, torch.Tensor]:
    """The buffers that are named as a norm's running statistics are."""
    return {
        name: buffer
        for name, buffer in buffers(model).items()
        if parameter_types.is_statistic(name.rpartition(".")[2]) and buffer.is_floating_point()
    }


def load_buffers(model: nn.Module, values: dict[str, torch.Tensor]) -> None:
    """Gives it copies, of those that it has."""
    for name in buffers(model).keys() & values.keys():
        path, _, own = name.rpartition(".")
        setattr(model.get_submodule(path), own, values[name].clone())


@contextlib.contextmanager
def spare_buffers(model: nn.Module) -> Iterator[None]:
    """Inside, the persistent ones are copies. Writing back would spoil a backward pass."""
    with contextlib.ExitStack() as stack:
        for name, buffer in buffers(model).items():
            path, _, own = name.rpartition(".")
            spare = {own: buffer.clone()}
            stack.enter_context(patching.attributes(model.get_submodule(path), **spare))
        yield


@contextlib.contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Each module gets its mode back, so that training is the same with and without an eval."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def dropouts(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, DROPOUTS)]


def set_dropout(model: nn.Module, rate: float | None) -> None:
    """None gives each layer its own rate back. It lasts, for blocks that are computed again."""
    for layer in dropouts(model):
        own = vars(layer).pop("_own_rate", layer.p)
        layer.p = own if rate is None else float(rate)
        if rate is not None:
            vars(layer)["_own_rate"] = own
