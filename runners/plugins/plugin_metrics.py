"""`workload.metrics_logger`: holds a plug-in's rows until the clock is stopped."""

import collections
import copy
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from timetrial.runners.backends.interface import STEPS_AHEAD

_MAX_HELD_ROWS = 2000
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class PluginMetrics:
    def __init__(self, hold: Callable[[Any], Any]) -> None:
        self._hold = hold
        self._rows: list[dict[str, Any]] = []
        self._step = 0
        self._losses: collections.deque[tuple[int, Any]] = collections.deque(maxlen=64)

    def append_scalar_metrics(
        self,
        metrics: Mapping[str, Any],
        global_step: int,
        preemption_count: int | None = None,
        is_eval: bool = False,
    ) -> None:
        """The last two arguments are AlgoPerf's, and ignored: only the runner logs evals."""
        row = {key: _unshared(self._hold(value)) for key, value in metrics.items()}
        self._rows.append(row | {"global_step": self._hold(global_step)})
        if "loss" in row:
            self._losses.append((self._step, row["loss"]))

    def end_step(self, step: int) -> bool:
        """Returns whether the held rows should be taken."""
        self._step = step
        return len(self._rows) >= _MAX_HELD_ROWS

    def finished_loss(self) -> float | None:
        """The newest logged loss that can be read without waiting for the device."""
        finished = [loss for step, loss in self._losses if step <= self._step - STEPS_AHEAD]
        value = _cell(finished[-1]) if finished else None
        return value if isinstance(value, float) else None

    def take(self) -> list[dict[str, Any]]:
        """The held rows, as plain values. The device must have been waited for."""
        rows, self._rows = self._rows, []
        return [{_as_text(key): _cell(value) for key, value in row.items()} for row in rows]


def _unshared(value: Any) -> Any:
    """A NumPy array may be changed in place before it is read."""
    return copy.copy(value) if type(value).__name__ == "ndarray" else value


def _cell(value: Any) -> Any:
    try:
        value = value.item() if hasattr(value, "item") else value
    except (ValueError, RuntimeError):  # Not a scalar.
        return _as_text(value)
    return value if value is None or isinstance(value, numbers.Real) else _as_text(value)


def _as_text(value: Any) -> str:
    """Text that a spreadsheet won't run as a formula."""
    text = str(value)
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text
