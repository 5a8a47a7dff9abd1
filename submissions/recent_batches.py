"""The last few training batches, on which to measure the batch statistics of averaged weights.

New ones would change what training sees, and by how often it is evaluated.
"""

import math
from collections.abc import Sequence
from typing import cast

from timetrial.common import trees
from timetrial.submissions.recipe import Batch
from timetrial.workloads import spec
from timetrial.workloads.adapter import Adapter

#: Each batch costs a forward pass on the clock at every eval, and is in every checkpoint.
_EXAMPLES, _MOST_BATCHES = 256, 8


def are_needed(workload: spec.Workload) -> bool:
    return cast(Adapter, workload).model.has_batch_statistics


def extended(batches: Sequence[Batch], batch: Batch, processes: int = 1) -> list[Batch]:
    """`batch` is one of that many equal shares of the global batch."""
    examples = len(trees.leaves(batch["targets"])[0]) * processes
    return [*batches, batch][-min(math.ceil(_EXAMPLES / examples), _MOST_BATCHES) :]
