"""Scores fixed sets of examples, each exactly once, on any number of devices."""

from collections.abc import Callable
from typing import Any

import numpy as np

from timetrial.common import trees
from timetrial.datasets.examples import Data, Examples
from timetrial.runners.base.ranks import Ranks
from timetrial.workloads import spec
from timetrial.workloads.adapter import Adapter


class Evaluator:
    def __init__(self, workload: Adapter, data: Data, ranks: Ranks) -> None:
        self._workload, self._ranks = workload, ranks
        self._splits = {
            "train": (data.train, workload.num_eval_train_examples),
            "validation": (data.validation, workload.num_validation_examples),
            **({"test": (data.test, workload.num_test_examples)} if data.test else {}),
        }

    def __call__(
        self, model: spec.ModelInitState, between_passes: Callable[[], None]
    ) -> dict[str, Any]:
        """`between_passes` is called equally often on every rank, and may raise to give up."""
        row = dict[str, Any]()
        for split, (examples, count) in self._splits.items():
            scores = self.scores(model, examples, np.arange(count), between_passes)
            row |= {f"{split}/{k}": v for k, v in self._workload.task.figures(scores).items()}
            if split != "train":
                row[f"{split}/num_examples"] = len(scores["loss"])
        return row

    def scores(
        self,
        model: spec.ModelInitState,
        examples: Examples,
        indices: np.ndarray,
        between_passes: Callable[[], None] = lambda: None,
    ) -> dict[str, Any]:
        """On every rank, with a row for each of the indices."""
        workload, count = self._workload, len(indices)
        size = workload.eval_rows_per_pass(workload.eval_batch_size)
        rows = workload.local_rows(size)
        queued, passes = [], []
        with workload.evaluating():
            for first in range(0, count, size):
                between_passes()
                # The last pass repeats an example to keep its shape, and the repeats are dropped.
                places = first + rows
                batch = workload.to_device(examples.read_fixed(indices[places.clip(max=count - 1)]))
                queued.append((places, workload.score(*model, batch)))
                # One pass stays queued, so that the device works while the host reads.
                while len(queued) > (first + size < count):
                    places, on_device = queued.pop(0)
                    passes.append((places, trees.apply(workload.to_host, on_device)))
        places, scores = _joined(self._ranks.gather(_joined(passes)))
        order = np.argsort(places)[:count]
        return trees.apply(lambda array: array[order], scores)


def _joined(parts: list[Any]) -> Any:
    return trees.apply(lambda *arrays: np.concatenate(arrays), *parts)
