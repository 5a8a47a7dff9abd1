"""A user's `nn.Module` as a member of a family."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from timetrial.common import generators, trees
from timetrial.common.errors import UsageError
from timetrial.workloads import parameter_types, spec
from timetrial.workloads.pytorch import adapter, internals, losses, model, modules
from timetrial.workloads.user import model as shared

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class Model(shared.Model, model.Model):
    def __init__(self, workload: adapter.Workload) -> None:
        super().__init__(workload)
        self._read_file(workload, "pytorch", losses)
        is_planned = workload.device.type == "meta"
        # Its values are needed to run it, so a plan tries it on the CPU.
        self._device = torch.device("cpu") if is_planned else workload.device
        module = self._new(seed=0)
        self._describe(module)
        with self._seeded(0):
            self.output_names = self._last_layer(module)
            if not is_planned:
                self._try_training(module)

    def build(self, words: Any) -> nn.Module:
        seed = np.random.SeedSequence([int(word) % 2**32 for word in np.ravel(words)])
        module = self._new(int(seed.generate_state(1)[0]))
        return self.govern(module if self._device == self.workload.device else _as_meta(module))

    def forward(self, module: Any, batch: Any) -> Any:
        positional, keywords = self.arguments(batch)
        return module(*positional, **keywords)

    def is_output(self, param_key: str) -> bool:
        return param_key.removeprefix("_orig_mod.").removeprefix("module.") in self.output_names

    def _in_fp32(self, outputs: Any) -> Any:
        return internals.map_tensors(lambda x: x.float() if x.is_floating_point() else x, outputs)

    def _new(self, seed: int) -> nn.Module:
        with self.task.explaining("pytorch_model()"), self._seeded(seed):
            module = self._make(**self._settings)
            if not isinstance(module, nn.Module):
                kind = type(module).__name__
                raise UsageError(f"pytorch_model() must return an nn.Module, not a {kind}.")
            if modules.MARK in vars(module) or "_was_tried" in vars(module):
                raise UsageError("pytorch_model() must make a new model each time it is called.")
            vars(module)["_was_tried"] = True
            module.to(self._device)
            if any(map(nn.parameter.is_lazy, module.parameters())):
                self._evaluate_once(module)
        return module.train()

    def _describe(self, module: nn.Module) -> None:
        parameters, layers = dict(module.named_parameters()), dict(module.named_modules())
        self.param_shapes = {n: spec.ShapeTuple(tuple(p.shape)) for n, p in parameters.items()}
        self.param_types = {}
        for name in parameters:
            parts = name.split(".")
            owners = [type(layers[".".join(parts[:depth])]) for depth in range(len(parts))]
            self.param_types[name] = parameter_types.in_layer(owners, name)
        self.width = shared.widest((tuple(p.shape) for p in parameters.values()), output_axis=0)
        self.layer_types = frozenset(map(type, layers.values()))
        self.has_dropout = bool(modules.dropouts(module))
        self.has_batch_statistics = any(isinstance(m, _BATCH_NORMS) for m in layers.values())
        with self.task.explaining("pytorch_model()"):
            dtypes = {name: str(p.dtype) for name, p in parameters.items()}
            shared.check_weights(dtypes, sum(p.requires_grad for p in parameters.values()))

    def _last_layer(self, module: nn.Module) -> set[str]:
        """Its parameters under each of their names, which tied ones have several of."""
        called: list[nn.Module] = []
        with contextlib.ExitStack() as stack:
            for layer in module.modules():
                if any(True for _ in layer.parameters(recurse=False)):
                    note = layer.register_forward_pre_hook(lambda each, _: called.append(each))
                    stack.enter_context(note)
            self._evaluate_once(module)
        own = {id(p) for layer in called[-1:] for p in layer.parameters(recurse=False)}
        return {n for n, p in module.named_parameters(remove_duplicate=False) if id(p) in own}

    def _evaluate_once(self, module: nn.Module) -> None:
        batch = self._sample()
        with self.task.explaining(self.calling(batch)), torch.no_grad():
            self.forward(module.eval(), batch)

    def _try_training(self, module: nn.Module) -> None:
        """A first pass may fill caches. After it, one pass must leave the next as it was."""
        batch, seen = self._sample(), []
        for _ in range(3):
            with self._seeded(0), modules.spare_buffers(module.train()):
                with self.task.explaining(self.calling(batch)):
                    outputs = self.forward(module, batch)
                with self.task.explaining(f"the loss, given outputs {trees.describe(outputs)},"):
                    found, _ = self.losses(outputs, batch["targets"], 0.0)
            seen.append((found.detach(), _numbers_in(module)))
        (before, old), (after, new) = seen[1:]
        changed = [name for name in new if new[name] != old.get(name)]
        with self.task.explaining("the backward pass"):
            if changed or not torch.allclose(before, after, 1e-3, 1e-6, equal_nan=True):
                what = f"the attribute {changed[0]}" if changed else "something"
                raise UsageError(
                    f"each training pass changes {what} in the model, which no checkpoint would "
                    "hold. Keep it in a persistent buffer: see register_buffer."
                )
            shared.check_weights({}, found.requires_grad)
            found.sum().backward()
        self.has_unused_parameters = any(
            p.requires_grad and p.grad is None for p in module.parameters()
        )

    def _sample(self) -> Any:
        rows = self.workload.sample(self.workload.audited_rows)
        return trees.apply(lambda array: adapter.as_tensor(array).to(self._device), rows)

    @contextlib.contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        gpus = [self._device] if self._device.type == "cuda" else []
        with generators.seeded(seed), torch.random.fork_rng(gpus):
            for gpu in gpus:
                torch.cuda.default_generators[gpu.index].manual_seed(seed)
            yield


def _numbers_in(module: nn.Module) -> dict[str, str]:
    tables = modules.buffers(module, persistent=False)
    return {name: repr(table.double().sum().item()) for name, table in tables.items()} | {
        f"{path}.{name}".lstrip("."): repr(value)
        for path, layer in module.named_modules()
        for name, value in vars(layer).items()
        if isinstance(value, int | float)
    }


def _as_meta(module: nn.Module) -> nn.Module:
    """`to` would untie tied weights."""
    copies: dict[int, Any] = {id(buffer): buffer.to("meta") for buffer in module.buffers()}
    copies |= {id(p): nn.Parameter(p.to("meta"), p.requires_grad) for p in module.parameters()}
    return copy.deepcopy(module, copies)
