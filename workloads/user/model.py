"""What the models of a user's .py file do alike in both frameworks."""

import abc
import inspect
import math
import re
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, cast

import numpy as np

from timetrial.common import trees
from timetrial.common.errors import UsageError
from timetrial.datasets.examples import Batch
from timetrial.workloads import family, losses, spec
from timetrial.workloads.adapter import Adapter
from timetrial.workloads.user import task

_NOT_FOR_THE_MODEL = ("inputs", "targets", "weights")
#: The names of a model's argument that says that it trains.
TRUE_IN_TRAINING = ("train", "training", "is_train", "is_training", "train_mode", "training_mode")
_LOSS = re.compile(r"loss|penalt|regulari[sz]|(?<![a-z])kld?(?![a-z])")
#: These also name a model's other heads and its features.
_LOSS_IF_SMALL = re.compile(r"balanc|commit|auxiliary|(?<![a-z])(aux|reg)(?![a-z])")


class Model(family.Model):
    is_random = ignores_targets = True
    workload: Any
    #: The names of the output layer's parameters.
    output_names: set[str]

    def _read_file(self, workload: Adapter, framework: str, ready_made: ModuleType) -> None:
        self.task, self._ready_made = cast(task.Task, workload.task), ready_made
        self._make, self._settings = self.task.find(f"{framework}_model"), workload.definition.model
        self._kind, self._loss_name = self.task.find("DEFINITION").loss, f"{framework}_loss"
        self._own_loss = self.task.find(self._loss_name)
        self._has_metrics = self.task.find("metrics") is not None
        self._keywords = [key for key in workload.sample(1) if key not in _NOT_FOR_THE_MODEL]
        self.loss_type = losses.TYPES.get(self._kind, spec.LossType.SOFTMAX_CROSS_ENTROPY)
        self.smooths_labels = self._kind in losses.CLASSIFYING or (
            self._kind is None and task.takes(self._own_loss, "label_smoothing")
        )
        with self.task.explaining("reading it"):
            if self._make is None:
                raise UsageError(f"it defines no {framework}_model(), which --framework needs.")
            if workload.execution.remat:
                raise UsageError("--remat knows no blocks in it. Recompute them in the model.")
            try:
                inspect.signature(self._make).bind(**self._settings)
            except TypeError as error:
                raise UsageError(
                    f"{framework}_model is called with what a TOML file has under [model], here "
                    f"{self._settings or 'nothing'}: {error}."
                ) from None

    @abc.abstractmethod
    def _in_fp32(self, outputs: Any) -> Any: ...

    @abc.abstractmethod
    def _stretched(self, params: Any, factor: float) -> Any:
        """With the output layer's weights that many times as large. It may reuse `params`."""

    def _predictions(self, outputs: Any, targets: Any) -> Any:
        """What the ready-made loss takes."""
        return self._in_fp32(losses.fitted(self._kind, outputs, targets))

    def check_outputs(self, model: Any, gather: Callable[[bool], Iterable[bool]]) -> int | None:
        """Refuses probabilities where a ready-made loss takes logits."""
        if self._kind not in losses.CLASSIFYING:
            return None
        workload = self.workload
        size = workload.eval_rows_per_pass(workload.eval_batch_size)
        batch = workload.to_device(workload.local_sample(size, evaluates=True))

        def logits(params: Any, state: Any) -> np.ndarray:
            mode = spec.ForwardPassMode.EVAL
            outputs, _ = workload.model_fn(params, batch, state, mode, None, False)
            workload.model_was_run = False
            return workload.to_host(self._predictions(outputs, batch["targets"]))

        def are_probabilities(outputs: np.ndarray) -> bool:
            return all(gather(bool(((outputs >= 0) & (outputs <= 1)).all())))

        first = logits(*model)
        if are_probabilities(first):
            # Small logits may lie from 0 to 1 by chance, but not with these weights too.
            specimens = ((*workload.specimen(), factor) for factor in (1e3, -1e3))
            wide = np.stack([logits(self._stretched(p, by), state) for p, state, by in specimens])
            if are_probabilities(wide) and not (wide == first).all():
                raise UsageError(
                    f"the model returns probabilities, and {self._kind} takes logits. Remove its "
                    "last sigmoid or softmax."
                )
        return first.shape[-1]

    def arguments(self, batch: Batch) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """What the user's model is called with."""
        positional = (batch["inputs"],) if "inputs" in batch else ()
        return positional, {key: batch[key] for key in self._keywords}

    def calling(self, batch: Batch) -> str:
        """For a message."""
        given = {key: batch[key] for key in ("inputs", *self._keywords) if key in batch}
        return f"the model, given {trees.describe(given)},"

    def losses(self, outputs: Any, targets: Any, label_smoothing: Any) -> tuple[Any, Any]:
        if self._kind:
            predictions = self._predictions(outputs, targets)
            return self._ready_made.compute(self._kind, predictions, targets, label_smoothing)
        extra = {"label_smoothing": label_smoothing} if self.smooths_labels else {}
        found = self._own_loss(self._in_fp32(outputs), targets, **extra)
        losses.check_per_example(self._loss_name, found, targets)
        return self._in_fp32(found), None

    def looks_like_a_loss(self, name: str, shape: tuple[int, ...], by_shape: bool = True) -> bool:
        """Of a value that the model gives out: one that is named so, a single number, or one for
        each example that has no name and no `metrics` to read it."""
        is_named = _LOSS.search(name.lower()) or (
            len(shape) < 2 and _LOSS_IF_SMALL.search(name.lower())
        )
        is_nameless = len(shape) == 1 and name.isdigit() and not self._has_metrics
        return bool(is_named) or (by_shape and (math.prod(shape) == 1 or is_nameless))

    def dropped_loss(self, what: str, detach: str) -> UsageError:
        reader = f"loss={self._kind!r}" if self._kind else self._loss_name
        return UsageError(
            f"{what} looks like an extra loss, and {reader} doesn't use it, so it would not be "
            f"trained on. Return it among the outputs, as zero in evals, and add it to each "
            f"example's loss in {self._loss_name}(outputs, targets). If it is no loss, {detach}."
        )

    def scores(self, outputs: Any, batch: Batch) -> dict[str, Any]:
        targets, weights = batch["targets"], batch["weights"]
        found, counted = self.losses(outputs, targets, 0.0)
        values = {"loss": found, "count": (found == found) | True}
        if self._kind in losses.CLASSIFYING:
            predictions = losses.fitted(self._kind, outputs, targets)
            values |= self._ready_made.marks(self._kind, predictions, targets)
        for mask in (each for each in (counted, weights) if each is not None):
            values = {key: rows * self.weights_for(mask, found) for key, rows in values.items()}
        scores = {key: rows.reshape(len(found), -1).sum(-1) for key, rows in values.items()}
        if self._has_metrics:

            def if_by_row(leaf: Any) -> Any:
                is_by_row = getattr(leaf, "shape", ())[:1] == (len(found),)
                return self._in_fp32(leaf) if is_by_row else None

            by_row = trees.apply(if_by_row, outputs)
            scores["whole"] = {"outputs": by_row, "targets": targets, "weights": weights}
        return scores

    def activation(self, outputs: Any) -> Any:
        if self._kind not in losses.CLASSIFYING:
            return self._in_fp32(outputs)
        return self._ready_made.activation(self._kind, self._in_fp32(losses.predictions(outputs)))


def widest(shapes: Iterable[tuple[int, ...]], output_axis: int) -> int:
    """The largest of the weight matrices' smaller sides, which in a transformer is its width."""
    sides = ((shape[output_axis], math.prod(shape)) for shape in shapes if len(shape) > 1)
    return max((min(outputs, size // max(outputs, 1)) for outputs, size in sides), default=1)


def check_weights(dtypes: dict[str, str], trained: int) -> None:
    for name, dtype in dtypes.items():
        if "complex" in dtype:  # Those of complex64 have been split by now.
            raise UsageError(f"the parameter {name} is {dtype}. Make it complex64, a pair of fp32.")
        if dtype.removeprefix("torch.") != "float32":
            raise UsageError(
                f"the parameter {name} is {dtype}. Parameters are fp32 in every mode: leave the "
                "casts to --precision."
            )
    if not trained:
        raise UsageError("the loss depends on no parameter that can be trained.")
