"""Sets a contender up as a trial: its model, its plug-in and its data."""

import functools
import importlib
from pathlib import Path

import numpy as np

from timetrial.benchmarks.bench.task import Task
from timetrial.datasets.shards import Dataset, TokenStream
from timetrial.runners import plugin_source, workload_data
from timetrial.runners.backends.interface import Backend
from timetrial.runners.clock import Clock
from timetrial.runners.job import Job
from timetrial.runners.options import Options
from timetrial.runners.trial_setup import Setup
from timetrial.workloads import registry
from timetrial.workloads.execution import Execution
from timetrial.workloads.lm.definition import Definition
from timetrial.workloads.lm.workload import LmWorkload

_SYNTHETIC_WINDOWS = 4096


def dataset_for(task: Task) -> Dataset:
    if task.data_location is not None:
        return workload_data.open_for(task.definition, task.data_location)
    model, windows = task.definition.model, max(_SYNTHETIC_WINDOWS, task.flags["batch_size"])
    size = windows * (model.context + 1)
    stream = TokenStream([np.random.RandomState(0).randint(0, model.vocab_size, size, np.int32)])
    return Dataset(
        location="memory",
        fingerprint="synthetic",
        source="synthetic",
        complete=False,
        tokenizer="none",
        vocab_size=model.vocab_size,
        train=stream,
        validation=stream,
    )


def set_up(task: Task, options: Options, backend: Backend, dataset: Dataset) -> Setup:
    plugin = _plugin_path(task.contender, options.framework)
    job = Job(options, task.definition, plugin, dataset.location, "bench", rng_seed=0)
    setup = Setup(job, backend, Clock(), dataset, build=functools.partial(build, task.contender))
    setup.start_algorithm()
    return setup


def build(
    contender: str, definition: Definition, framework: str, execution: Execution
) -> LmWorkload:
    if contender in ("ours", "empty"):
        return registry._build(definition, framework, execution)
    module = importlib.import_module(f"{__package__}.{contender}_{framework}")
    workload = module.Workload(definition, execution)
    workload.set_matmul_precision(workload.precision)
    return workload


def _plugin_path(contender: str, framework: str) -> Path:
    if contender == "ours":
        return plugin_source.locate("adamw", framework)
    name = "empty_plugin" if contender == "empty" else f"stock_adamw_{framework}"
    return Path(__file__).with_name(f"{name}.py")
