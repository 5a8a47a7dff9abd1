"""Builds all that a trial needs, and refuses what can't work, before its folder is touched."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from timetrial.common.errors import CommandError, UsageError
from timetrial.datasets.loader import TrainBatches
from timetrial.datasets.shards import Dataset
from timetrial.runners import (
    console,
    idle_gpu,
    plugin_source,
    plugins,
    precision_check,
    provenance,
    rules,
    seeds,
    workload_data,
)
from timetrial.runners.algorithm import Algorithm
from timetrial.runners.backends.interface import Backend
from timetrial.runners.clock import Clock
from timetrial.runners.evaluation import Evaluator
from timetrial.runners.input_queue import InputQueue
from timetrial.runners.job import Job
from timetrial.runners.options import Options
from timetrial.runners.records.plugin_metrics import PluginMetrics
from timetrial.workloads import registry
from timetrial.workloads.execution import Execution
from timetrial.workloads.lm.definition import Definition
from timetrial.workloads.lm.workload import LmWorkload

_SHORTEST_SAFE_STEP_HINT = 100
_Builder = Callable[[Definition, str, Execution], LmWorkload]


class Setup:
    """The cheap part is built at once. `start_algorithm` builds the model and its optimizer."""

    algorithm: Algorithm

    def __init__(
        self,
        job: Job,
        backend: Backend,
        clock: Clock,
        dataset: Dataset,
        build: _Builder = registry._build,
    ) -> None:
        self.job, self.backend, self.clock, self._dataset = job, backend, clock, dataset
        options, definition = job.options, job.definition
        self.rules = rules.in_force(definition, options)
        self.non_standard = rules.departures(self.rules, definition, options.traces)
        self.non_standard += workload_data.departures(definition, dataset)
        self.workload = self._build_workload(build)
        self._check_device()
        self.metrics = PluginMetrics(backend.hold)
        self.workload.metrics_logger = self.metrics if backend.peers.is_leader else None
        self.evaluator = Evaluator(self.workload, dataset, backend.peers)

        backend.seed(job.trial_seed)
        with explaining_pmap([job.plugin_path]):
            self.plugin = plugins.load(job.plugin_path)
        check_helper_flags(options, self.plugin)
        self.batch_size = self._choose_batch_size()
        self.tokens_per_batch = self.batch_size * definition.model.context
        eval_size = self.plugin.size_for("get_eval_batch_size", definition.name)
        self.workload.eval_batch_size = eval_size or definition.eval_batch_size

        changed = self._undo_precision_change()
        precision = precision_check.measure(self.workload) | {"changed_by_plugin": changed}
        self.provenance = self._describe(precision)
        if not all(backend.peers.gather(precision["in_band"])):
            self.non_standard.append("the measured matmul error is outside the mode's band")

    def start_algorithm(self) -> None:
        workload, seed = self.workload, self.job.trial_seed
        batches = TrainBatches(
            self._dataset.train,
            workload.definition.model.context,
            self.batch_size,
            seeds.derive(seed, "data"),
        )
        rows = workload.local_rows(self.batch_size)
        queue = InputQueue(lambda number: batches.batch(number, rows), workload.to_device)
        with explaining_pmap(self.plugin.files):
            self.algorithm = Algorithm(
                self.plugin, workload, self.backend, queue, self.job.point, seed
            )
        self.provenance["precision"]["changed_by_plugin"] |= self._undo_precision_change()

    def _build_workload(self, build: _Builder) -> LmWorkload:
        options, definition = self.job.options, self.job.definition
        workload = build(definition, options.framework, options.execution)
        workload.eval_period_time_sec = self.rules.eval_period_sec
        workload.num_train_examples = self._dataset.train.num_windows(definition.model.context)
        self.backend.attach(workload)
        if definition.step_hint < _SHORTEST_SAFE_STEP_HINT:
            self._warn(f"below a step hint of {_SHORTEST_SAFE_STEP_HINT}, warm-ups may round to 0.")
        return workload

    def _check_device(self) -> None:
        options = self.job.options
        problem = idle_gpu.explain(options.framework) if self.workload.platform == "cpu" else None
        if problem := max(self.backend.peers.gather(problem or "")):
            idle_gpu.refuse_if_needed(problem, self.job.definition, options.allow_cpu)
            self._warn(f"{problem} This run trains on the CPU.")
            self.non_standard.append(idle_gpu.MARK)

    def _choose_batch_size(self) -> int:
        definition, devices = self.job.definition, self.workload.device_count
        size = self.job.options.batch_size or self.plugin.size_for(
            "get_batch_size", definition.name
        )
        if size is None:
            size = definition.batch_size
            self._warn(
                f"the plug-in has no batch size for {definition.name}, so the workload's default "
                f"of {size} is used. --batch_size sets another."
            )
        if size % devices:
            raise UsageError(
                f"a batch size of {size} doesn't divide among {devices} devices. "
                f"Pass a --batch_size that is a multiple of {devices}."
            )
        if size > self.workload.num_train_examples:
            raise UsageError(
                f"the data is too small: {self.workload.num_train_examples:,} training windows "
                f"for a batch size of {size:,}. Prepare more, or lower --batch_size."
            )
        return size

    def _undo_precision_change(self) -> bool:
        changed = precision_check.undo_change(self.workload)
        if changed:
            self._warn(
                "the plug-in changed the process-wide matmul precision. It is set back to "
                f"{self.workload.precision.mode}: choose the mode with --precision."
            )
        return changed

    def _describe(self, precision: dict[str, Any]) -> dict[str, Any]:
        job = self.job
        block = provenance.of_run(
            job.options.framework,
            self.workload,
            precision=precision,
            devices=self.backend.devices(),
            batch_size=self.batch_size,
            dataset=self._dataset,
            plugin=self.plugin,
            seed={key: getattr(job, key) for key in ("rng_seed", "study", "trial", "trial_seed")},
        )
        return block | {"rules": dataclasses.asdict(self.rules), "hyperparameters": job.point}

    def _warn(self, message: str) -> None:
        if self.backend.peers.is_leader:
            console.warn(message)


def check_helper_flags(options: Options, plugin: plugins.Plugin) -> None:
    """Refuses a flag that only the gradient helpers act on, if the plug-in imports none."""
    flags = {
        "--micro_batch_size": options.micro_batch_size,
        "--sharding=fsdp": options.sharding == "fsdp",
    }
    for flag in (flag for flag, is_given in flags.items() if is_given):
        if not plugin_source.uses_gradient_helper(plugin.files):
            raise UsageError(
                f"{plugin.files[0]} doesn't use {flag}. Drop the flag, or compute "
                f"gradients with timetrial.submissions.{options.framework}_gradients."
            )


@contextlib.contextmanager
def explaining_pmap(files: Iterable[Path]) -> Iterator[None]:
    """Only once it fails, since a working plug-in may have pmap code that it never runs."""
    try:
        yield
    except CommandError:
        raise
    except Exception as error:
        if not plugin_source.uses_pmap(files):
            raise
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:160]}"
        raise UsageError(
            f"the plug-in is written for jax.pmap, and arrays here have no device axis ({cause}).\n"
            "Use jax.jit, and drop jax_utils.replicate, lax.psum, lax.pmean and the split of rng "
            "by device: see docs/submissions.md."
        ) from error
