"""What the models of a user's .py file do alike in both frameworks."""

import dataclasses
import functools
import inspect
import math
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import numpy as np

from timetrial.common import trees
from timetrial.common.errors import UsageError
from timetrial.datasets.ragged import IGNORED
from timetrial.workloads import losses, spec
from timetrial.workloads.adapter import Adapter
from timetrial.workloads.losses import Loss, Outputs
from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.spec import LossType, Tensor
from timetrial.workloads.user.workload import find, takes

_NOT_FOR_THE_MODEL = ("inputs", "targets", "weights")
#: The names of a model's argument that says that it trains.
TRUE_IN_TRAINING = ("train", "training", "is_train", "is_training", "train_mode", "training_mode")
#: The examples on which `couples_rows` is tried, and the share of a result that rounding may move.
TRIED_ROWS, _ROUNDING = 8, 2e-6
NOTHING_TO_TRAIN = "the loss depends on no parameter that can be trained."
_LOSS = re.compile(r"loss|penalt|regulari[sz]|(?<![a-z])kld?(?![a-z])")
#: These also name a model's other heads and its features.
_LOSS_IF_SMALL = re.compile(r"balanc|commit|auxiliary|(?<![a-z])(aux|reg)(?![a-z])")


class ModelFile:
    """What a user's file defines for one framework, whose `losses` module is `framework_losses`."""

    def __init__(self, workload: Adapter, framework: str, framework_losses: ModuleType) -> None:
        self.task = task = workload.task
        self.make, self._loss_name = find(task, f"{framework}_model"), f"{framework}_loss"
        self._objective_name = f"{framework}_objective"
        #: The name of the ready-made loss, if it has one.
        self.kind: str | None = find(task, "DEFINITION").loss
        self._has_metrics = find(task, "metrics") is not None
        self.in_fp32 = framework_losses.in_fp32
        self._keys = list(workload.sample(1))
        self.objective: Callable[..., Outputs] | None = find(task, self._objective_name)
        #: The data's keys that the model gets as keywords.
        self.keywords = [
            k for k in self._keys if k not in _NOT_FOR_THE_MODEL and not self.objective
        ]
        with task.explaining("reading it"):
            if self.make is None:
                raise UsageError(f"it defines no {framework}_model(), which --framework needs.")
            maker = self.make.__init__ if inspect.isclass(self.make) else self.make
            #: Those by which an NNX or Equinox model takes its random key.
            self.seed_arguments = [
                name
                for name, each in inspect.signature(maker).parameters.items()
                if framework == "jax" and name in ("key", "rngs") and name not in task.config
                if not isinstance(each.default, str | int)
            ]
            try:
                inspect.signature(self.make).bind(
                    **dict.fromkeys(self.seed_arguments) | task.config
                )
            except TypeError as error:
                raise UsageError(
                    f"{framework}_model is called with what a TOML file has under [model], here "
                    f"{task.config or 'nothing'}: {error}."
                ) from None
        if self.objective:
            loss = Loss(type=LossType.SOFTMAX_CROSS_ENTROPY, compute=_losses_of_objective)
        else:
            loss = (
                self._fitted(framework_losses.ready_made(self.kind)) if self.kind else self._own()
            )
        padding = workload.data.train.padding if workload.data else None
        if padding and padding.fills and not self.kind and "weights" not in self._keys:
            loss = _without_padding(loss, padding.fills.get("targets") == IGNORED)
        self.loss = dataclasses.replace(loss, ignores_targets=True)

    def _fitted(self, loss: Loss) -> Loss:
        """A ready-made loss that takes a dict of outputs too, and checks their shape."""
        fitted = functools.partial(losses.fitted, str(self.kind))
        return dataclasses.replace(
            loss,
            compute=lambda x, targets, smoothing: loss.compute(
                fitted(x, targets), targets, smoothing
            ),
            judge=lambda x, targets: loss.judge(fitted(x, targets), targets),
            activation=lambda x: loss.activation(
                losses.predictions(x) if loss.smooths_labels else x
            ),
        )

    def _own(self) -> Loss:
        function = find(self.task, self._loss_name)
        smooths = takes(function, "label_smoothing")

        def compute(outputs: Outputs, targets: Tensor, smoothing: float) -> tuple[Tensor, None]:
            extra = {"label_smoothing": smoothing} if smooths else {}
            found = function(self.in_fp32(outputs), targets, **extra)
            losses.check_per_example(self._loss_name, found, targets)
            return self.in_fp32(found), None

        kind = LossType.SOFTMAX_CROSS_ENTROPY
        return Loss(type=kind, compute=compute, activation=self.in_fp32, smooths_labels=smooths)

    def eval_outputs(self, loss: Loss, outputs: Outputs, batch: DeviceBatch) -> dict[str, Tensor]:
        """A file's `metrics` gets the `whole` of the outputs that have a row for each example."""
        found = losses.sum_by_example(loss, outputs, batch)
        if not self._has_metrics:
            return found

        def if_by_row(leaf: Tensor) -> Tensor | None:
            is_by_row = getattr(leaf, "shape", ())[:1] == found["loss"].shape
            return self.in_fp32(leaf) if is_by_row else None

        given = {key: batch[key] if key in self._keys else None for key in ("targets", "weights")}
        if self.objective:
            outputs = outputs[1] if isinstance(outputs, tuple) else outputs
        return found | {"whole": {"outputs": trees.apply(if_by_row, outputs), **given}}

    def inputs(self, batch: DeviceBatch) -> DeviceBatch:
        return {key: batch[key] for key in ("inputs", *self.keywords) if key in batch}

    def arguments(self, batch: DeviceBatch) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
        """What the user's model is called with."""
        positional = (batch["inputs"],) if "inputs" in batch else ()
        return positional, {key: batch[key] for key in self.keywords}

    def calling(self, batch: DeviceBatch) -> AbstractContextManager[None]:
        if self.objective:
            given = trees.describe(self.own_part(batch))
            return self.task.explaining(f"{self._objective_name}, given {given},")
        return self.task.explaining(f"the model, given {trees.describe(self.inputs(batch))},")

    def own_part(self, batch: DeviceBatch) -> DeviceBatch:
        """Without what the adapter adds for plug-ins."""
        return {key: batch[key] for key in self._keys}

    def looks_like_a_loss(self, name: str, shape: tuple[int, ...], by_shape: bool = True) -> bool:
        """Of a value that the model gives out: one that is named so, a single number, or one for
        each example that has no name and no `metrics` to read it."""
        is_named = _LOSS.search(name.lower()) or (
            len(shape) < 2 and _LOSS_IF_SMALL.search(name.lower())
        )
        is_nameless = len(shape) == 1 and name.isdigit() and not self._has_metrics
        return bool(is_named) or (by_shape and (math.prod(shape) == 1 or is_nameless))

    def dropped_loss(self, what: str, detach: str) -> UsageError:
        own = self._objective_name if self.objective else self._loss_name
        reader = f"loss={self.kind!r}" if self.kind else own
        return UsageError(
            f"{what} looks like an extra loss, and {reader} doesn't use it, so it would not be "
            f"trained on. Add it to each example's loss in {self._objective_name}(model, batch). "
            f"If it is no loss, {detach}."
        )


def _without_padding(loss: Loss, has_padded_labels: bool) -> Loss:
    """Or the mean of a user's loss for each target would shrink with a batch's padding."""

    def compute(
        outputs: Outputs, targets: Tensor, smoothing: float
    ) -> tuple[Tensor, Tensor | None]:
        found, _ = loss.compute(outputs, targets, smoothing)
        if found.ndim == 1:
            return found, None
        if has_padded_labels and found.shape == targets.shape:
            return found, targets != IGNORED
        raise UsageError(
            f"the loss has the shape {tuple(found.shape)}, and its mean would count the padding. "
            "Return one loss for each example, or give the batch `weights` that are 0 there."
        )

    return dataclasses.replace(loss, compute=compute)


def checked_objective(returned: Outputs, batch: DeviceBatch, trains: bool) -> Outputs:
    """What an objective returned. In training only its losses, since nothing reads the rest."""
    is_pair = isinstance(returned, tuple) and len(returned) == 2
    found, rows = returned[0] if is_pair else returned, len(trees.leaves(batch)[0])
    if tuple(getattr(found, "shape", ()))[:1] != (rows,):
        raise UsageError(
            "the objective must return a loss for each example, or a pair of that and outputs for "
            f"metrics(). For {rows} examples it returned {trees.describe(returned) or returned}. "
            "Don't reduce it over the batch. Add a term for the whole batch to each example's loss."
        )
    return found if trains else returned


def _losses_of_objective(
    outputs: Outputs, targets: Tensor, smoothing: float
) -> tuple[Tensor, None]:
    return outputs[0] if isinstance(outputs, tuple) else outputs, None


def couples_rows(function: Callable[[Any], np.ndarray], batch: Any, rows: int) -> bool:
    """Whether the first half of a result changes with the second half of a batch of so many rows.
    The function must draw the same random numbers each time."""
    half = rows // 2
    other = np.minimum(np.arange(rows), half - 1)
    first, again, changed = (
        function(
            trees.apply(lambda x, order=order: x[order] if getattr(x, "ndim", 0) else x, batch)
        )[:half]
        for order in (np.arange(rows), np.arange(rows), other)
    )
    noise = 4 * np.abs(first - again).max(initial=0) + _ROUNDING * np.abs(first).max(initial=0)
    return bool(np.abs(first - changed).max(initial=0) > noise)


def check_logits(
    workload: Adapter, model: spec.ModelInitState, gather: Callable[[bool], Iterable[bool]]
) -> int | None:
    """Refuses probabilities where a ready-made loss takes logits. Returns the number of logits."""
    if (kind := find(workload.task, "DEFINITION").loss) not in losses.CLASSIFYING:
        return None
    size = workload.eval_rows_per_pass(workload.eval_batch_size)
    batch = workload.to_device(workload.local_sample(size, evaluates=True))

    def logits(params: spec.ParameterContainer, state: spec.ModelAuxiliaryState) -> np.ndarray:
        outputs, _ = workload.model_fn(params, batch, state, spec.ForwardPassMode.EVAL, None, False)
        workload.model_was_run = False
        return workload.to_host(losses.fitted(kind, outputs, batch["targets"]))

    def are_probabilities(outputs: np.ndarray) -> bool:
        return all(gather(bool(((outputs >= 0) & (outputs <= 1)).all())))

    def stretched(factor: float) -> np.ndarray:
        params, state = workload.dummy_model()
        return logits(workload.scale_output_layer(params, factor), state)

    first = logits(*model)
    if are_probabilities(first):
        # Small logits may lie from 0 to 1 by chance, but not with these weights too.
        wide = np.stack([stretched(1e3), stretched(-1e3)])
        if are_probabilities(wide) and not (wide == first).all():
            raise UsageError(
                f"the model returns probabilities, and {kind} takes logits. Remove its last "
                "sigmoid or softmax."
            )
    return first.shape[-1]


def widest(shapes: Iterable[tuple[int, ...]], output_axis: int) -> int:
    """The largest of the weight matrices' smaller sides, which in a transformer is its width."""
    sides = ((shape[output_axis], math.prod(shape)) for shape in shapes if len(shape) > 1)
    return max((min(outputs, size // max(outputs, 1)) for outputs, size in sides), default=1)


def check_weights(dtypes: dict[str, str], frozen: Collection[str], how_to_freeze: str) -> None:
    for name, dtype in ((name, dtype.removeprefix("torch.")) for name, dtype in dtypes.items()):
        if "complex" in dtype:  # Those of complex64 have been split by now.
            raise UsageError(f"the parameter {name} is {dtype}. Make it complex64, a pair of fp32.")
        if dtype != "float32" and not (dtype == "bfloat16" and name in frozen):
            raise UsageError(
                f"the parameter {name} is {dtype}. Parameters are fp32 in every mode: leave the "
                f"casts to --precision. Only one that {how_to_freeze} may be bfloat16."
            )
    if dtypes.keys() <= set(frozen):
        raise UsageError(NOTHING_TO_TRAIN)
