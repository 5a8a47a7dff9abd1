"""Sets a contender up as a trial: its model, its plug-in and its data."""

import dataclasses
from pathlib import Path

from timetrial.benchmarks.bench.launching import Measurement
from timetrial.datasets.examples import Data
from timetrial.runners.backends.interface import Backend
from timetrial.runners.base.clock import Clock
from timetrial.runners.base.job import Job
from timetrial.runners.base.options import Options
from timetrial.runners.plugins import plugin_source
from timetrial.runners.trials.setup import Setup
from timetrial.workloads import audit, registry

_SYNTHETIC_EXAMPLES = 4096


def data_for(measurement: Measurement) -> Data:
    family = measurement.task
    if measurement.data_location is not None:
        return family.open(measurement.data_location)
    data = family.synthetic(max(_SYNTHETIC_EXAMPLES, measurement.flags["batch_size"]))
    assert data is not None
    return data


def set_up(measurement: Measurement, options: Options, backend: Backend) -> Setup:
    plugin = _plugin_path(measurement.contender, options.framework)
    job = Job(
        options,
        measurement.task,
        plugin,
        measurement.data_location or "",
        "bench",
        rng_seed=0,
    )
    variant = None if measurement.contender in ("ours", "empty") else measurement.contender
    setup = Setup(job, backend, Clock(), data_for(measurement), variant)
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
    return audit.summarise(own.operators(), own.precision.mode, own.audited_rows)[
        "flops_per_example"
    ]


def _plugin_path(contender: str, framework: str) -> Path:
    if contender == "ours":
        return plugin_source.locate("adamw", framework)
    name = "empty_plugin" if contender == "empty" else f"stock_adamw_{framework}"
    return Path(__file__).with_name(f"{name}.py")
