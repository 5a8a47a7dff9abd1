"""A user's `nn.Module` as a member of a family."""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from timetrial.common import generators, trees
from timetrial.common.errors import UsageError
from timetrial.workloads import parameter_types, spec
from timetrial.workloads.pytorch import adapter, internals, losses, model, modules, recomputation
from timetrial.workloads.user import model as shared
from timetrial.workloads.user import pytorch_weights, structure

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
#: Of the training passes whose gradients are looked at. Each may skip other layers.
_SEEDS = range(3)
_DEEPEST = 4


class Model(shared.Model, model.Model):
    def __init__(self, workload: adapter.Workload) -> None:
        super().__init__(workload)
        self._read_file(workload, "pytorch", losses)
        is_planned = workload.device.type == "meta"
        # Its values are needed to run it, so a plan tries it on the CPU.
        self._device = torch.device("cpu") if is_planned else workload.device
        #: What the trial passes find: hand-written checkpoints, and weights with sparse gradients.
        self._recomputing, self._sparse = set[str](), set[str]()
        #: Arguments such as `training`, whose defaults would keep the model in one mode.
        self._switches = set[str]()
        recomputation.follow_checkpoints()
        module = self._new(seed=0)
        self._describe(module)
        with self._seeded(0), recomputation.repeating(contextlib.nullcontext):
            self.output_names = self._last_layer(module)
            if not is_planned:
                self._try_training(module)

    def build(self, words: Any) -> nn.Module:
        seed = np.random.SeedSequence([int(word) % 2**32 for word in np.ravel(words)])
        module = self._new(int(seed.generate_state(1)[0]))
        return self.govern(module if self._device == self.workload.device else _as_meta(module))

    def forward(self, module: Any, batch: Any) -> Any:
        positional, keywords = self.arguments(batch)
        modes = dict.fromkeys(self._switches, getattr(module, "training", True))
        return module(*positional, **modes | keywords)

    def is_output(self, param_key: str) -> bool:
        return param_key.removeprefix("_orig_mod.").removeprefix("module.") in self.output_names

    def _stretched(self, params: Any, factor: float) -> Any:
        for name, parameter in params.named_parameters():
            if self.is_output(name):
                parameter.detach().mul_(factor)
        return params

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
            if inspect.ismethod(module.forward):  # TorchScript's has no signature.
                names = inspect.signature(module.forward).parameters
                self._switches.update(name for name in shared.TRUE_IN_TRAINING if name in names)
            if any(map(nn.parameter.is_lazy, module.parameters())):
                self._evaluate_once(module)
            pytorch_weights.split_complex(module)
            pytorch_weights.make_gradients_dense(module, self._sparse)
            recomputation.follow_functions(self._recomputing)
        return module.train()

    def _describe(self, module: nn.Module) -> None:
        parameters, layers = dict(module.named_parameters()), dict(module.named_modules())
        self.param_shapes = {n: spec.ShapeTuple(tuple(p.shape)) for n, p in parameters.items()}
        self.param_types = {}
        for name in parameters:
            parts = name.split(".")
            owners = [type(module.get_submodule(".".join(parts[:n]))) for n in range(len(parts))]
            self.param_types[name] = parameter_types.in_layer(owners, name)
        self.width = shared.widest((tuple(p.shape) for p in parameters.values()), output_axis=0)
        self.layer_types = frozenset(map(type, layers.values()))
        self.has_dropout = bool(modules.dropouts(module))
        self.has_batch_statistics = any(isinstance(m, _BATCH_NORMS) for m in layers.values())
        arrays = parameters | modules.buffers(module)
        self.structure = structure.digest(
            {name: (x.shape, str(x.dtype), x.requires_grad) for name, x in arrays.items()},
            {name: structure.of_layer(layer, vars(layer)) for name, layer in layers.items()},
        )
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
        seen = []
        for _ in range(3):
            with self._training_pass(module, seed=0) as (_, found):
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
            self._try_gradients(module)

    def _try_gradients(self, module: nn.Module) -> None:
        trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
        hidden, unused = list[str](), list[str]()
        for seed in _SEEDS:
            module.zero_grad()
            with self._training_pass(module, seed) as (outputs, found):
                graph = self._check_for_extra_losses(module, outputs, found)
                with recomputation.finding_functions(self._recomputing):
                    found.sum().backward()
            in_graph = {id(getattr(node, "variable", None)) for node in graph}
            for name, p in trained.items():
                if p.grad is None:
                    unused.append(name)
                elif id(p) not in in_graph:
                    hidden.append(name)
                elif p.grad.is_sparse:
                    self._sparse.add(name)
        # No trial pass can rule out a layer that is seldom skipped, or an expert that gets no rows.
        self.has_unused_parameters = not hidden
        if hidden and unused and self.workload.device_count > 1:
            raise UsageError(
                f"DDP can't train this model: a pass may leave {unused[0]} out, and a hand-written "
                f"checkpoint hides {hidden[0]} from DDP's search for such weights. Use "
                "torch.utils.checkpoint."
            )

    @contextlib.contextmanager
    def _training_pass(self, module: nn.Module, seed: int) -> Iterator[tuple[Any, torch.Tensor]]:
        """Gives the outputs and the losses. Afterwards the buffers are as before."""
        batch, before = self._sample(), modules.statistics(module)
        with self._seeded(seed), modules.spare_buffers(module.train()):
            with self.task.explaining(self.calling(batch)):
                outputs = self.forward(module, batch)
            with self.task.explaining(f"the loss, given outputs {trees.describe(outputs)},"):
                self._check_labels(outputs, batch["targets"])
                found, _ = self.losses(outputs, batch["targets"], 0.0)
            after = modules.statistics(module)  # A hand-written norm is told by these.
            self.has_batch_statistics |= any(not x.equal(after[k]) for k, x in before.items())
            yield outputs, found

    def _check_labels(self, outputs: Any, targets: torch.Tensor) -> None:
        """Before the loss sees them: on a GPU, one out of range would end the process."""
        if self._kind == "cross_entropy" and not targets.is_floating_point():
            classes = self._predictions(outputs, targets).shape[-1]
            if targets.max() >= classes and self.workload.data:
                self.task.check(self.workload.data, classes)

    def _check_for_extra_losses(self, module: nn.Module, outputs: Any, found: Any) -> set[Any]:
        """Returns the nodes of the loss's graph."""
        graph = _graph_of(found)
        places = {"the model's output ": outputs} | {
            f"the model's attribute {path}{'.' * bool(path)}": vars(layer)
            for path, layer in module.named_modules()
        }
        for place, values in places.items():
            for name, value in _computed(values):
                if value.grad_fn not in graph and self.looks_like_a_loss(name, value.shape):
                    raise self.dropped_loss(place + name, "detach() it")
        return graph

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


def _graph_of(loss: torch.Tensor) -> set[Any]:
    nodes, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += (each for each, _ in node.next_functions)
    return nodes


def _computed(value: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in it that were computed from the weights, each with its dotted path."""
    for path, leaf in trees.named_leaves(value, name):
        is_record = dataclasses.is_dataclass(leaf) and not isinstance(leaf, type | nn.Module)
        if is_record and path.count(".") < _DEEPEST:
            fields = (field.name for field in dataclasses.fields(leaf))
            yield from _computed({key: getattr(leaf, key, None) for key in fields}, path)
        elif torch.is_tensor(leaf) and leaf.grad_fn is not None:
            yield path, leaf


def _numbers_in(module: nn.Module) -> dict[str, str]:
    tables = modules.buffers(module, persistent=False)
    return {
        name: repr((x if x.is_complex() else x.double()).sum().item()) for name, x in tables.items()
    } | {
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
