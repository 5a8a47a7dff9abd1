"""Scores a fixed set of windows, each exactly once, on any number of devices."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from timetrial.datasets.shards import Dataset, TokenStream
from timetrial.runners.backends.peers import Peers
from timetrial.workloads.lm.workload import LmWorkload


class Evaluator:
    def __init__(self, workload: LmWorkload, dataset: Dataset, peers: Peers) -> None:
        self._workload = workload
        self._dataset = dataset
        self._peers = peers

    def __call__(self, params: Any, between_passes: Callable[[], None]) -> dict[str, Any]:
        """`between_passes` is called equally often on every rank, and may raise to give up."""
        workload, metrics = self._workload, dict[str, Any]()
        for split, stream, windows in (
            ("train", self._dataset.train, workload.definition.num_eval_train_examples),
            ("validation", self._dataset.validation, workload.definition.num_validation_examples),
        ):
            loss, scored = self.mean_loss(params, stream, windows, between_passes)
            metrics |= {f"{split}/loss": loss, f"{split}/ppl": _exp(loss)}
        return metrics | {"validation/num_examples": scored}

    def mean_loss(
        self, params: Any, stream: TokenStream, windows: int, between_passes: Callable[[], None]
    ) -> tuple[float, int]:
        """The loss per token of the first `windows` windows, and how many were scored."""
        workload, context = self._workload, self._workload.definition.model.context
        size = workload.eval_windows_per_pass(workload.eval_batch_size)
        rows = workload.local_rows(size)
        queued, losses = [], []
        with workload.evaluating():
            for first in range(0, windows, size):
                between_passes()
                # The last pass repeats a window to keep its shape, and the repeats are dropped.
                indices = first + rows
                batch = workload.to_device(stream.windows(indices.clip(max=windows - 1), context))
                queued.append((workload.window_losses(params, batch), indices < windows))
                # One pass stays queued, so that the device works while the host reads.
                while len(queued) > (first + size < windows):
                    on_device, real = queued.pop(0)
                    losses.append(workload.to_host(on_device)[real])
        own = np.concatenate(losses)
        shares = self._peers.gather((float(own.sum(dtype=np.float64)), len(own)))
        total, scored = map(sum, zip(*shares, strict=True))
        return total / (scored * context), scored


def _exp(loss: float) -> float:
    try:
        return math.exp(loss)
    except OverflowError:
        return math.inf
