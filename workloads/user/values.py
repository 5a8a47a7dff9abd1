"""What a survey finds among the values of a user's data, and which of them are mistakes."""

import collections
from typing import Any, NamedTuple

import numpy as np

from timetrial.common import trees
from timetrial.datasets.examples import Batch
from timetrial.datasets.ragged import IGNORED
from timetrial.workloads import losses

# Probabilities that were rounded to two digits, or stored in 16 bits, don't quite sum to 1.
_SUM_TOLERANCE = 0.05


class Value(NamedTuple):
    """Rows count from 0, as a user's arrays do."""

    value: float
    split: str
    row: int
    column: str

    def __str__(self) -> str:
        return f"row {self.row} of {self.split!r} has {self.value:.8g} in `{self.column}`"


class Values:
    """`look` is given each chunk of a survey. `loss` is the ready-made one, if any."""

    def __init__(self, loss: str | None) -> None:
        self._loss = loss
        self._found: dict[tuple[str, str, str], Value] = {}
        self._negative: collections.Counter[str] = collections.Counter()

    def look(self, split: str, indices: np.ndarray, batch: Batch) -> None:
        def note(what: str, column: str, values: np.ndarray, where: Any, sign: int = 0) -> None:
            """Keeps the first row that has one, or with a `sign` the highest or the lowest."""
            if not (where := np.broadcast_to(where, values.shape)).any():
                return
            if sign:
                where = where & (values == (np.max if sign > 0 else np.min)(values[where]))
            rows = np.flatnonzero(where.reshape(len(indices), -1).any(axis=1))
            row = rows[indices[rows].argmin()]
            new = Value(float(values[row][where[row]].flat[0]), split, int(indices[row]), column)
            both = (self._found.get((what, split, column), new), new)
            self._found[what, split, column] = min(
                both, key=lambda each: (-sign * each.value if sign else 0, each.row)
            )

        for column, values in trees.named_leaves(batch):
            if values.dtype.kind == "f":
                with np.errstate(over="ignore"):
                    note("not finite", column, values, ~np.isfinite(values.astype(np.float32)))
            if values.dtype.kind == "i" or column in ("targets", "weights"):
                for sign in (1, -1):
                    note(f"extreme {sign}", column, values, values == values, sign)
            if column == "weights":
                note("negative weight", column, values, values < 0)
        targets = batch.get("targets")
        if self._loss not in losses.CLASSIFYING or not isinstance(targets, np.ndarray):
            return
        if self._loss == "binary_cross_entropy" or targets.dtype.kind != "f":
            labels = targets.astype(np.float32)
            counted = (labels != IGNORED) & np.isfinite(labels) & _has_weight(batch, labels)
            self._negative[split] += int((counted & (labels < 0)).sum())
            note("highest label", "targets", labels, counted, 1)
            note("negative label", "targets", labels, counted & (labels < 0), -1)
            note("fraction", "targets", labels, counted & (labels < 0) & (labels != labels.round()))
            note("zero", "targets", labels, counted & (labels >= 0) & (labels < 0.5))
        elif targets.ndim > 1:
            sums = targets.sum(axis=-1, dtype=np.float64)
            note(
                "sum", "targets", sums, (abs(sums - 1) > _SUM_TOLERANCE) & _has_weight(batch, sums)
            )
            note("negative probability", "targets", targets, targets < 0)

    def suspects(self) -> list[Value]:
        """Where a model or a loss is likeliest to fail: what isn't finite, and the extremes."""
        return [*self._all("not finite"), *self._all("extreme 1"), *self._all("extreme -1")]

    def remarks(self) -> list[str]:
        return [
            f"{self._negative[each.split]:,} negative labels are left out of the loss and the "
            f"metrics: {each}."
            for each in self._all("negative label")
        ] + [f"a value isn't finite in fp32: {each}." for each in self._all("not finite")]

    def fault(self, classes: int | None = None) -> str | None:
        """What makes the data wrong for its loss, with that many logits if they are known."""
        for each in self._all("not finite"):
            if each.column == "weights" or (self._loss and each.column == "targets"):
                return f"{each}, which isn't finite in fp32."
        for each in self._all("negative weight"):
            return f"{each}. A weight is 0 or more."
        for each in self._all("negative probability"):
            return f"{each}, and cross_entropy takes floats for probabilities."
        for each in self._all("sum"):
            return (
                f"the probabilities in row {each.row} of {each.split!r} sum to {each.value:.4g}. "
                "cross_entropy takes floats that sum to 1, or integer labels. If an example has "
                "several labels, use binary_cross_entropy."
            )
        if not self._all("highest label"):
            return None
        return self._label_fault(2 if self._loss == "binary_cross_entropy" else classes)

    def _label_fault(self, classes: int | None) -> str | None:
        high = max(self._all("highest label"), key=lambda each: each.value)
        low = min(self._all("negative label"), key=lambda each: each.value, default=None)
        has_zero = bool(self._all("zero"))
        if classes and high.value > classes - 1:
            start = "" if has_zero or high.value > classes else " Do the labels count from 1?"
            return (
                f"{high}, and the model's outputs stand for the labels 0 to {classes - 1}.{start}"
            )
        if low is None:
            return None
        fills_the_logits = high.value - low.value + 1 == classes
        if fills_the_logits or self._all("fraction") or (high.value <= 1 and not has_zero):
            return (
                f"{low}, which looks like a class, but a negative label is left out of the loss. "
                f"Make the labels count from 0. To leave a target out, label it {IGNORED}."
            )
        return None

    def _all(self, what: str) -> list[Value]:
        return [each for key, each in self._found.items() if key[0] == what]


def _has_weight(batch: Batch, targets: np.ndarray) -> np.ndarray | bool:
    """Which targets have a weight. Weights that don't fit are refused elsewhere."""
    weights = batch.get("weights")
    if not isinstance(weights, np.ndarray) or weights.shape != targets.shape[: weights.ndim]:
        return True
    return (weights != 0).reshape(*weights.shape, *[1] * (targets.ndim - weights.ndim))
