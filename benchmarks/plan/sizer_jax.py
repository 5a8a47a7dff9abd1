"""A JAX plug-in's steps, as the accelerator's real compiler makes them."""

from typing import Any, cast

import jax

from timetrial.benchmarks.plan import gpu_program, program, sizer, steps
from timetrial.benchmarks.plan.topology import Gpus, Topology
from timetrial.runners.base.options import Options
from timetrial.workloads import registry
from timetrial.workloads.definition import Definition
from timetrial.workloads.jax.adapter import Workload


class Sizer(sizer.Sizer):
    workload: Workload
    left_out = "fragmentation, the queued batches, and branches that later steps take"

    def __init__(
        self,
        options: Options,
        definition: Definition,
        topology: Topology,
        point: dict[str, Any] | None,
    ) -> None:
        data = registry.shaping_data(definition, options.data_dir)
        workload = cast(Workload, registry.build(definition, "jax", options.execution, data))
        super().__init__(workload, options, point)
        self._training = steps.Training(workload, self.plugin, point)
        devices = jax.devices()
        if isinstance(topology, Gpus):
            self.limit_bytes, kind = topology.pool_bytes, topology.card.kind
            self._describe = gpu_program.describe
            self.left_out += ". CUDA and NCCL take their memory outside the pool"
        else:
            self.limit_bytes, kind = devices[0].device_memory_bytes_limit, devices[0].device_kind
            self._describe = program.describe
        self.devices = {
            "platform": workload.platform,
            "kind": kind,
            "count": len(devices),
            "processes": len({device.process_index for device in devices}),
        }

    def train(self, batch_size: int) -> sizer.Step:
        return self._describe(self._training.lower(batch_size), self.limit_bytes)

    def evaluate(self, rows: int) -> sizer.Step:
        state_bytes = program.bytes_per_device(self._training.state())
        return self._describe(steps.lower_eval(self.workload, rows), self.limit_bytes, state_bytes)

    def restoring_bytes(self) -> int:
        """One set: a resume lets go of the fresh weights and state before it places the saved."""
        weights = jax.tree.leaves(self.workload.abstract_model())
        return program.bytes_per_device([*weights, *self._training.state()])
