"""Makes the model of a user's `nn.Module`, from what a few trial passes show of it."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from timetrial.common import trees
from timetrial.common.errors import UsageError
from timetrial.workloads import parameter_types
from timetrial.workloads.adapter import completed
from timetrial.workloads.losses import Outputs, fitted
from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.param_spec import ParamSpec, Tensor
from timetrial.workloads.pytorch import adapter, global_batch, losses, modules, recomputation
from timetrial.workloads.pytorch.adapter import PyTorchWorkload
from timetrial.workloads.pytorch.model import PyTorchModel
from timetrial.workloads.user import model as shared
from timetrial.workloads.user import pytorch_objective, pytorch_weights, structure
from timetrial.workloads.user.model import ModelFile
from timetrial.workloads.user.pytorch_objective import WithObjective
from timetrial.workloads.user.workload import check_data

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
#: Of the training passes whose gradients are looked at. Each may skip other layers.
_SEEDS = range(3)
_DEEPEST = 4


def pytorch_model(config: dict[str, Any], workload: PyTorchWorkload) -> PyTorchModel:
    file = ModelFile(workload, "pytorch", losses)
    tried = _Tryout(file, workload)
    with modules.seeded(0, tried.device):
        module = tried.network()
    layers = dict(module.named_modules())
    arrays = dict(module.named_parameters()) | modules.buffers(module)
    digest = structure.digest(
        {name: (x.shape, str(x.dtype), x.requires_grad) for name, x in arrays.items()},
        {name: structure.of_layer(layer, vars(layer)) for name, layer in layers.items()},
    )
    with modules.seeded(0, tried.device), recomputation.repeating(contextlib.nullcontext):
        parameters = _param_spec(module, tried.last_layer(module))
        if workload.device.type != "meta":
            tried.try_training(module)
            if isinstance(module, WithObjective):
                tried.try_objective(module)
    return PyTorchModel(
        parameters=parameters,
        network=tried.network,
        has_own_weights=True,
        forward=tried.forward,
        loss=file.loss,
        eval_outputs=file.eval_outputs,
        has_dropout=bool(modules.dropouts(module)),
        has_other_randomness=True,
        has_other_statistics=tried.moves_statistics
        or any(isinstance(layer, _BATCH_NORMS) for layer in layers.values()),
        has_unused_parameters=tried.may_skip_weights,
        has_objective=bool(file.objective),
        couples_examples=tried.couples_examples,
        warning=tried.warning,
        structure=digest,
        layer_types=frozenset(map(type, layers.values())),
    )


def _param_spec(module: nn.Module, outputs: set[str]) -> ParamSpec:
    shapes = {name: tuple(p.shape) for name, p in module.named_parameters()}
    found = ParamSpec(shared.widest(shapes.values(), output_axis=0), *outputs)
    for name, shape in shapes.items():
        parts = name.split(".")
        owners = [type(module.get_submodule(".".join(parts[:n]))) for n in range(len(parts))]
        gates = 4 if "lstm.weight_" in name else 1
        found.tensors[name] = Tensor(shape, parameter_types.in_layer(owners, name), stacked=gates)
    return found


class _Tryout:
    """Makes and calls the user's module, as a few passes before the trial show that it needs."""

    def __init__(self, file: ModelFile, workload: PyTorchWorkload) -> None:
        self._file, self.workload, self.task = file, workload, workload.task
        # Its values are needed to run it, so a plan tries it on the CPU.
        self.device = torch.device("cpu") if workload.device.type == "meta" else workload.device
        self.moves_statistics = self.may_skip_weights = self.couples_examples = False
        self.warning: str | None = None
        self._split_layers: list[str] = []
        #: What the passes find: hand-written checkpoints, and weights with sparse gradients.
        self._recomputing, self._sparse = set[str](), set[str]()
        #: Arguments such as `training`, whose defaults would keep the model in one mode.
        self._switches = set[str]()
        recomputation.follow_checkpoints()

    def forward(self, module: nn.Module, batch: DeviceBatch) -> Outputs:
        if self._file.objective:
            return module(self._file.own_part(batch))
        positional, keywords = self._file.arguments(batch)
        modes = dict.fromkeys(self._switches, getattr(module, "training", True))
        return module(*positional, **modes | keywords)

    def network(self) -> nn.Module:
        with self.task.explaining("pytorch_model()"):
            module = self._file.make(**self.task.config)
            if not isinstance(module, nn.Module):
                kind = type(module).__name__
                raise UsageError(f"pytorch_model() must return an nn.Module, not a {kind}.")
            if modules.MARK in vars(module) or "_was_tried" in vars(module):
                raise UsageError("pytorch_model() must make a new model each time it is called.")
            vars(module)["_was_tried"] = True
            module.to(self.device)
            if inspect.ismethod(module.forward):  # TorchScript's has no signature.
                names = inspect.signature(module.forward).parameters
                self._switches.update(name for name in shared.TRUE_IN_TRAINING if name in names)
            if self._file.objective:
                module = WithObjective(module, self._file.objective)
            if any(map(nn.parameter.is_lazy, module.parameters())):
                self._evaluate_once(module)
            pytorch_weights.split_complex(module)
            named = dict(module.named_parameters())
            frozen = [name for name, p in named.items() if not p.requires_grad]
            dtypes = {name: str(p.dtype) for name, p in named.items()}
            shared.check_weights(dtypes, frozen, "has requires_grad=False")
            pytorch_weights.widen_bf16(module)
            pytorch_weights.make_gradients_dense(module, self._sparse)
            recomputation.follow_functions(self._recomputing)
            for layer in map(module.get_submodule, self._split_layers):
                vars(layer)["forward"] = global_batch.Split(layer, self.workload.compiled)
        return module.train()

    def last_layer(self, module: nn.Module) -> set[str]:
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
        with self._file.calling(batch), torch.no_grad():
            self.forward(module.eval(), batch)

    def try_training(self, module: nn.Module) -> None:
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
            if not found.requires_grad:
                raise UsageError(shared.NOTHING_TO_TRAIN)
            self._try_gradients(module)

    def try_objective(self, module: WithObjective) -> None:
        """Batch norms stay in eval mode meanwhile, since their statistics are each rank's own."""
        batch = self._file.own_part(self._sample(shared.TRIED_ROWS))
        for layer in module.modules():
            layer.training = not (isinstance(layer, _BATCH_NORMS) or _has_own_statistics(layer))
        with self._file.calling(batch):
            self.couples_examples = pytorch_objective.couples_examples(module, batch, self.device)
            if not self.couples_examples or self.workload.device_count == 1:
                return
            layers = pytorch_objective.layers_to_split(module, batch, self.device)
        self._split_layers = [name for name in layers if layers[name]]
        if whole := [name for name in layers if not layers[name]]:
            self.warning = (
                f"{whole[0]} mixes a batch's examples, so every rank runs it on the whole batch. "
                "To share that work, return a row for each example, and mix in the objective."
            )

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
        self.may_skip_weights = not hidden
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
        with modules.seeded(seed, self.device), modules.spare_buffers(module.train()):
            with self._file.calling(batch):
                outputs = self.forward(module, batch)
            with self.task.explaining(f"the loss, given outputs {trees.describe(outputs)},"):
                self._check_labels(outputs, batch["targets"])
                found, _ = self._file.loss.compute(outputs, batch["targets"], 0.0)
            after = modules.statistics(module)  # A hand-written norm is told by these.
            self.moves_statistics |= any(not x.equal(after[k]) for k, x in before.items())
            yield outputs, found

    def _check_labels(self, outputs: Outputs, targets: torch.Tensor) -> None:
        """Before the loss sees them: on a GPU, one out of range would end the process."""
        if self._file.kind == "cross_entropy" and not targets.is_floating_point():
            classes = fitted("cross_entropy", outputs, targets).shape[-1]
            if targets.max() >= classes and self.workload.data:
                check_data(self.task, self.workload.data, classes)

    def _check_for_extra_losses(
        self, module: nn.Module, outputs: Outputs, found: torch.Tensor
    ) -> set[Any]:
        """Returns the nodes of the loss's graph."""
        graph = _graph_of(found)
        places = {"the model's output ": outputs} | {
            f"the model's attribute {path}{'.' * bool(path)}": vars(layer)
            for path, layer in module.named_modules()
        }
        for place, values in places.items():
            for name, value in _computed(values):
                if value.grad_fn not in graph and self._file.looks_like_a_loss(name, value.shape):
                    raise self._file.dropped_loss(place + name, "detach() it")
        return graph

    def _sample(self, count: int | None = None) -> DeviceBatch:
        rows = completed(self.workload.sample(count or self.workload.audited_rows))
        return trees.apply(lambda array: adapter.as_tensor(array).to(self.device), rows)


def _has_own_statistics(layer: nn.Module) -> bool:
    return any(parameter_types.is_statistic(name) for name, _ in layer.named_buffers(recurse=False))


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
