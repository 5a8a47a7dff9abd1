"""Scores fixed sets of examples, each exactly once, on any number of devices."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from timetrial.common import trees
from timetrial.datasets import ragged
from timetrial.datasets.examples import Data, Examples
from timetrial.runners.base.ranks import Ranks
from timetrial.workloads import spec
from timetrial.workloads.adapter import Adapter


class Evaluator:
    def __init__(self, workload: Adapter, data: Data, ranks: Ranks) -> None:
        self._workload, self._data, self.ranks = workload, data, ranks
        self._splits = {
            "train": (data.eval_train or data.train, workload.num_eval_train_examples),
            "validation": (data.validation, workload.num_validation_examples),
            **({"test": (data.test, workload.num_test_examples)} if data.test else {}),
        }

    def __call__(
        self,
        model: spec.ModelInitState,
        between_passes: Callable[[], None],
        known: Mapping[str, dict[str, Any]] | None = None,
    ) -> dict[str, Any]:
        """`between_passes` is called equally often on every rank, and may raise to give up.
        `known` has any `split_outputs` that the caller took already."""
        row = dict[str, Any]()
        for split in self._splits:
            outputs = (known or {}).get(split) or self.split_outputs(model, split, between_passes)
            metrics = self._workload.task.compute_metrics(self._data, outputs)
            row |= {f"{split}/{name}": value for name, value in metrics.items()}
            if split != "train":
                row[f"{split}/num_examples"] = len(outputs["loss"])
        return row

    def split_outputs(
        self,
        model: spec.ModelInitState,
        split: str,
        between_passes: Callable[[], None] = lambda: None,
    ) -> dict[str, Any]:
        examples, count = self._splits[split]
        return self.outputs(model, examples, np.arange(count), between_passes)

    def outputs(
        self,
        model: spec.ModelInitState,
        examples: Examples,
        indices: np.ndarray,
        between_passes: Callable[[], None] = lambda: None,
    ) -> dict[str, Any]:
        """On every rank, with a row for each of the indices."""
        workload, count = self._workload, len(indices)
        if workload.has_fixed_eval_batches:
            return self._in_whole_batches(model, examples, indices, between_passes)
        size = workload.eval_rows_per_pass(workload.eval_batch_size)
        rows = workload.local_rows(size)
        queued, passes = [], []
        with workload.evaluating():
            for first in range(0, count, size):
                between_passes()
                # The last pass repeats an example to keep its shape, and the repeats are dropped.
                chosen = indices[np.arange(first, first + size).clip(max=count - 1)]
                seeds = chosen.astype(np.uint64)
                batch = examples.read_share(chosen, seeds, rows, workload.device_count)
                queued.append(workload.eval_outputs(model, workload.to_device(batch)))
                # One pass stays queued, so that the device works while the host reads.
                while len(queued) > (first + size < count):
                    passes.append(trees.apply(workload.to_host, queued.pop(0)))
        by_pass = trees.apply(lambda *arrays: np.stack(arrays), *passes)
        places, shares = zip(*self.ranks.gather((rows, by_pass)), strict=True)
        order = np.argsort(np.concatenate(places))

        def in_order(*by_rank: np.ndarray) -> np.ndarray:
            whole = np.concatenate(by_rank, axis=1)[:, order]
            return whole.reshape(len(whole) * size, *whole.shape[2:])[:count]

        return trees.apply(in_order, *shares)

    def _in_whole_batches(
        self,
        model: spec.ModelInitState,
        examples: Examples,
        indices: np.ndarray,
        between_passes: Callable[[], None],
    ) -> dict[str, Any]:
        """A batch's number is its seed, and the last batch may be short."""
        workload, (first, step) = self._workload, self._workload.eval_turns
        size, found = workload.task.eval_batch_size, {}
        count = -(-len(indices) // size)
        with workload.evaluating():
            for turn in range(0, count, step):
                between_passes()
                number = min(turn + first, count - 1)  # Every rank must take part in every turn.
                batch = examples.read_fixed(indices[number * size : (number + 1) * size])
                found[number] = workload.eval_whole_batch(model, batch, number)
        for others in self.ranks.gather(found) if step > 1 else ():
            found |= others
        fills = examples.padding.fills if examples.padding else {}
        return ragged.concatenate(
            [found[n] for n in range(count)], {f"whole.{k}": fills[k] for k in fills}
        )
