"""A PyTorch plug-in's real steps, run on tensors that have no memory."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from timetrial.benchmarks.plan import sizing
from timetrial.benchmarks.plan.meta_gpus import DataParallel
from timetrial.benchmarks.plan.meta_memory import Meter
from timetrial.benchmarks.plan.topology import Gpus
from timetrial.common.errors import UsageError
from timetrial.runners.base.options import Options
from timetrial.runners.plugins.algorithm import Algorithm, train_state
from timetrial.runners.plugins.plugin_metrics import PluginMetrics
from timetrial.workloads import registry
from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.pytorch import adapter, shards
from timetrial.workloads.task import Task

_STEPS = 2  # Most optimizers make their state in the first.


class Sizer(sizing.Sizer):
    workload: "_Workload"
    left_out = (
        "CUDA's and NCCL's own memory, kernels' scratch space, fragmentation, and branches that "
        "later steps take"
    )

    def __init__(
        self, options: Options, task: Task, gpus: Gpus, point: dict[str, Any] | None
    ) -> None:
        data = registry.shaping_data(task, options.data_dir)
        workload = _Workload(task, options.execution, data)
        workload.set_matmul_precision(workload.precision)
        with Meter() if workload.is_sharded else contextlib.nullcontext() as audit:
            workload.operators()  # Finds the attention kernel.
        #: Under FSDP a step may take less than the start, when a rank has the whole model.
        self._start_bytes = audit.peak_bytes if audit else 0
        workload.metrics_logger = PluginMetrics(hold=lambda value: None)
        super().__init__(workload, options, point)
        self.limit_bytes = gpus.card.memory_bytes
        counts = dict.fromkeys(("count", "processes"), gpus.count)
        self.devices = {"platform": "gpu", "kind": gpus.card.kind, **counts}
        self._meter = Meter()

    def train(self, batch_size: int) -> sizing.Step:
        workload, meter = self.workload, self._meter
        backend: Any = _Host()
        queue: Any = (workload.batch(batch_size) for _ in itertools.count())
        with self._measuring():
            self._algorithm = Algorithm(self.plugin, workload, backend, queue, self.point, seed=0)
            self._fresh_bytes = meter.live_bytes
            if workload.is_sharded:
                self._start_bytes, meter.peak_bytes = max(self._start_bytes, meter.peak_bytes), 0
            for step in range(_STEPS):
                self._algorithm.update(step, train_state)
        self._trained_bytes = meter.live_bytes
        if meter.has_faked_values:
            self.left_out += ". The plug-in reads tensors' values, and was given 1 for each"
        return self._step()

    def evaluate(self, rows: int) -> sizing.Step:
        workload, algorithm = self.workload, self._algorithm
        self._meter.peak_bytes = 0
        with self._measuring():
            if self.plugin.prepare_for_eval is not None:
                algorithm.prepare_for_eval(_STEPS)
            with workload.evaluating():
                workload.eval_outputs(algorithm.model, workload.batch(rows, evaluates=True))
        return self._step()

    def restoring_bytes(self) -> int:
        """The saved state and gradients arrive beside what a new process has made by then."""
        weights = sum(shards.local(p).nbytes for p in self._algorithm.params.parameters())
        return max(self._fresh_bytes + self._trained_bytes - weights, self._start_bytes)

    def _step(self) -> sizing.Step:
        """`arguments` are what stays between two steps: weights, gradients and optimizer state."""
        peak, held = self._meter.peak_bytes, self._meter.live_bytes
        return {
            "fits": peak <= self.limit_bytes,
            "memory_bytes": peak,
            "memory": {"arguments": held, "temporaries": peak - held},
        }

    @contextlib.contextmanager
    def _measuring(self) -> Iterator[None]:
        try:
            meter = self._meter
            with meter.compiling(self.workload.compiled), meter.following_resizes(), meter:
                yield
        except NotImplementedError as error:
            cause = str(error).partition("\n")[0][:200]
            raise UsageError(
                "the plug-in uses an operator that needs a tensor's values, and plan has only "
                f"shapes ({cause})\nPlan a shipped baseline instead."
            ) from error


class _Workload(adapter.PyTorchWorkload):
    def distribute(self, module: torch.nn.Module) -> torch.nn.Module:
        return super().distribute(module) if self.is_sharded else DataParallel(module)

    def batch(self, rows: int, evaluates: bool = False) -> DeviceBatch:
        return self.to_device(self.local_sample(rows, evaluates))


class _Host:
    """All that an algorithm asks of a backend."""

    def keys(self, seeds: np.ndarray) -> list[Any]:
        return list(seeds)

    def place_state(self, optimizer_state: Any, params: Any) -> Any:
        return optimizer_state
