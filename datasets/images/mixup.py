"""Mixup's part on the host: which images go together, and in which shares."""

import numpy as np

from timetrial.datasets import examples
from timetrial.datasets.examples import Batch

_MIXUP_BETA = 0.2


class Mixed(examples.Wrapped):
    """Mixup, of each example with the one before it in the global batch. The device mixes them.

    `inputs` is a pair: the images, and for each device the image before its first. `targets` is a
    pair too: each example's label, and the label before it. `share` is the example's own weight.
    """

    def read_share(
        self, indices: np.ndarray, seeds: np.ndarray, rows: np.ndarray, devices: int
    ) -> Batch:
        each = len(indices) // devices
        needed = np.concatenate((rows, rows[::each] - 1))
        read = self._examples.read(indices[needed], seeds[needed])
        labels, first_labels = np.split(read["targets"], [len(rows)])
        other_labels = np.roll(labels, 1)
        other_labels[::each] = first_labels
        draws = np.random.RandomState(divmod(int(seeds[0]), 2**32))
        return {
            "inputs": tuple(np.split(read["inputs"], [len(rows)])),
            "targets": (labels, other_labels),
            "share": np.full(len(rows), draws.beta(_MIXUP_BETA, _MIXUP_BETA), np.float32),
        }
