"""Sets a contender up as a trial: its model, its plug-in and its data."""

import dataclasses
from pathlib import Path

from timetrial.benchmarks.bench.launching import Measurement
from timetrial.runners.backends.interface import Backend
from timetrial.runners.base.clock import Clock
from timetrial.runners.base.job import Job
from timetrial.runners.base.options import Options
from timetrial.runners.plugins import plugin_source
from timetrial.runners.trials.setup import Setup
from timetrial.workloads import audit, registry

_SYNTHETIC_EXAMPLES = 4096


def set_up(measurement: Measurement, options: Options, backend: Backend) -> Setup:
    task, contender, location = measurement.task, measurement.contender, measurement.data_location
    if contender == "ours":
        plugin = plugin_source.locate("adamw", options.framework)
    else:
        name = "empty_plugin" if contender == "empty" else f"stock_adamw_{options.framework}"
        plugin = Path(__file__).with_name(f"{name}.py")
    examples = max(_SYNTHETIC_EXAMPLES, measurement.flags["batch_size"])
    data = task.synthetic(examples) if location is None else task.open(location)
    assert data is not None
    job = Job(options, task, plugin, location or "", "bench", rng_seed=0)
    variant = None if contender in ("ours", "empty") else contender
    setup = Setup(job, backend, Clock(), data, variant)
    setup.start_algorithm()
    return setup


def flops_per_token(setup: Setup) -> float:
    """Of our model, whichever the contender."""
    workload = setup.workload
    if counted := workload.task.family.flops_per_token(workload.task.config):
        return counted
    if workload.task.file:
        return setup.provenance["precision"]["flops_per_example"]
    # A fused attention kernel hides its products, or repeats some.
    execution = dataclasses.replace(
        workload.execution, attention="reference", remat=False, torch_compile=False
    )
    own = registry.build(workload.task, setup.job.options.framework, execution, setup.data)
    summary = audit.summarise(own.operators(), own.precision.mode, own.audited_rows)
    return summary["flops_per_example"]
