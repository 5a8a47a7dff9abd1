"""What a framework must estimate for a plan."""

import abc
from typing import Any

from timetrial.common.errors import UsageError
from timetrial.runners.base import console
from timetrial.runners.base.options import Options
from timetrial.runners.plugins import loading, plugin_source
from timetrial.runners.plugins.compat import pmap_source
from timetrial.runners.plugins.plugin_files import Sources
from timetrial.runners.trials.checks import precision_check
from timetrial.workloads.adapter import Adapter

#: One device's figures. It has `fits` and `memory_bytes`, and `memory` unless a compiler refused.
Step = dict[str, Any]


class Sizer(abc.ABC):
    """Make and use it with the topology attached."""

    #: What one device offers the framework.
    limit_bytes: int
    #: As in a run's provenance.
    devices: dict[str, Any]
    #: What the figures don't count.
    left_out: str

    def __init__(self, workload: Adapter, options: Options, point: dict[str, Any] | None) -> None:
        self.workload, self.point = workload, point
        path = plugin_source.locate(options.submission_path, options.framework)
        if options.framework == "jax" and pmap_source.is_certain(Sources(path).files):
            raise UsageError("plan can't size a plug-in written for jax.pmap. Plan a baseline.")
        self.plugin = loading.load(path, options.framework)
        if precision_check.undo_change(workload):
            console.warn("the plug-in changed the matmul precision. As in a run, it is set back.")
        loading.check_helper_flags(options, self.plugin)

    @abc.abstractmethod
    def train(self, batch_size: int) -> Step:
        """It comes first: the other two need the state that training leaves."""

    @abc.abstractmethod
    def evaluate(self, rows: int) -> Step: ...

    @abc.abstractmethod
    def restoring_bytes(self) -> int:
        """The peak while a checkpoint is loaded."""
