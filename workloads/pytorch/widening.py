"""Runs a model whose weights a plug-in has cast to bf16, as one with those values in fp32."""

import contextlib
import functools
from collections.abc import Iterator, Mapping

import torch
from torch import nn

from timetrial.workloads.pytorch import modules, recomputation

#: An attribute of the workload's own DDP wrapper: the types that it was made for.
_TYPES = "timetrial_weight_types"


def _types(model: nn.Module) -> list[torch.dtype]:
    return [p.dtype for p in model.parameters() if p.requires_grad]


def note_types(wrapper: nn.Module) -> nn.Module:
    vars(wrapper)[_TYPES] = _types(wrapper)
    return wrapper


def follow_cast(params: nn.Module, first_buffers: Mapping[str, torch.Tensor]) -> bool:
    """Undoes what a cast did beside the weights. Returns whether any trained one is bf16."""
    types = _types(params)
    if vars(params).get(_TYPES, types) != types:
        # DDP's hooks are gone, and each rank would quietly train on its own. This makes new ones.
        params.__setstate__(params.__getstate__())
        note_types(params)
    if torch.bfloat16 not in types:
        return False
    model = modules.unwrap(params)
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        first, (path, _, own) = first_buffers.get(name, buffer), name.rpartition(".")
        if buffer.dtype == torch.bfloat16 != first.dtype:
            restored = first if torch.equal(first.bfloat16(), buffer) else buffer
            setattr(model.get_submodule(path), own, restored.to(first.dtype, copy=True))
    return True


def widened(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Inside, and when a block is computed again, the layers read their bf16 weights in fp32."""
    recomputation.follow_checkpoints()
    wide = {p: p.float() for p in model.parameters() if p.dtype == torch.bfloat16}
    return recomputation.repeating(functools.partial(_reading, model, wide))


@contextlib.contextmanager
def _reading(model: nn.Module, wide: Mapping[nn.Parameter, torch.Tensor]) -> Iterator[None]:
    """An attribute hides the parameter of its name, which DDP and the optimizer still find."""
    with contextlib.ExitStack() as stack:
        for layer in model.modules():
            for name, p in layer.named_parameters(recurse=False, remove_duplicate=False):
                if p in wide and name not in vars(layer):
                    vars(layer)[name] = wide[p]
                    stack.callback(vars(layer).pop, name)
        yield
