"""Builds all that a trial needs, and refuses what can't work, before its folder is touched."""

import contextlib
import dataclasses
import operator
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from timetrial.common import patching
from timetrial.common.errors import UsageError
from timetrial.common.metrics import SHARED_SECONDS
from timetrial.datasets.examples import Batch, Data
from timetrial.datasets.loader import TrainBatches
from timetrial.datasets.workers import Workers
from timetrial.runners.backends.interface import Backend
from timetrial.runners.base import console, seeds
from timetrial.runners.base.clock import Clock
from timetrial.runners.base.job import Job
from timetrial.runners.plugins import loading
from timetrial.runners.plugins.algorithm import Algorithm, train_state
from timetrial.runners.plugins.compat import pmap_source
from timetrial.runners.plugins.input_queue import InputQueue
from timetrial.runners.plugins.plugin_files import Sources
from timetrial.runners.plugins.plugin_metrics import PluginMetrics
from timetrial.runners.records import documents, ownership
from timetrial.runners.trials import libraries, provenance, resuming, reuse, rules
from timetrial.runners.trials.checks import idle_gpu, model_check, precision_check
from timetrial.runners.trials.checks.referee import Referee
from timetrial.runners.trials.evaluation import Evaluator
from timetrial.workloads import registry
from timetrial.workloads.adapter import Adapter

_SHORTEST_SAFE_STEP_HINT = 100
_BYTES_PER_PARAMETER = 8


class Setup:
    """The cheap part is built at once. `start_algorithm` builds the model and its optimizer,
    and starts any data `workers`, which end when they are closed or with the process."""

    algorithm: Algorithm

    def __init__(
        self,
        job: Job,
        backend: Backend,
        clock: Clock,
        data: Data,
        variant: str | None = None,
        shelf: reuse.Shelf | None = None,
    ) -> None:
        """`variant` names another model of the family, for a benchmark."""
        options, task = job.options, job.task
        # A resumed trial goes on as it began, whatever the defaults are now.
        before = backend.ranks.from_leader(lambda: _provenance_to_resume(job))
        self.rules = rules.in_force(task, options, job.evals_close_in)
        if before:
            self.rules = self.rules.as_begun(before)
            data = data.of_revision(before["data"].get("revision", 1))
        self.job, self.backend, self.clock, self.data = job, backend, clock, data
        self.workers = Workers()
        #: Whether the process has run other trials, so that its peak memory isn't this one's.
        self.has_used_process = shelf is not None and shelf.trials > 1
        if len(set(backend.ranks.gather(data.fingerprint))) > 1:
            raise UsageError("the ranks have different data. Give them all the same.")
        self.non_standard = rules.departures(self.rules, task, options)
        self.non_standard += data.departures
        self.non_standard += [
            f"{SHARED_SECONDS}, as other jobs could use the node"
        ] * job.shares_node
        kept, key = shelf.workloads if shelf else {}, reuse.key(job, data)
        self.workload = (
            kept[key].as_new(data) if key in kept else self._build_workload(variant, before)
        )
        if before:
            resuming.check_batch_divides(before, self.workload.device_count, job.folder)
        self.workload.eval_period_time_sec = self.rules.eval_period_sec
        backend.attach(self.workload)
        self._check_device()
        self.metrics = PluginMetrics(backend.hold)
        # A value of sharded tensors takes every rank to compute, so each must enter that branch.
        all_log = options.framework == "pytorch" and options.sharding == "fsdp"
        self.workload.metrics_logger = self.metrics if all_log or backend.ranks.is_leader else None
        self.evaluator = Evaluator(self.workload, data, backend.ranks)
        if key not in kept:
            columns = model_check.inspect(self.workload, data, self.evaluator, bool(before))
            audit = {} if variant else precision_check.audit_model(self.workload)
            kept[key] = reuse.Checked(self.workload, columns, audit)
        checked = kept[key]
        self.eval_columns = checked.eval_columns
        for note in (*data.left_out, *data.remarks):
            self.warn(note)
        own = self.workload.task.sources()
        self.workload_sources = {f"workload/{name}": content for name, content in own.items()}

        eager = dataclasses.replace(options.execution, torch_compile=False)
        self.referee = Referee(
            backend, data, clock, lambda: registry.build(task, options.framework, eager, data)
        )

        self.sources = Sources(job.plugin_path)
        self.sources.check_unedited(job.plugin_digest)
        #: `resuming.conditions` of the attempts before this one.
        self.earlier: dict[str, Any] = {}
        self._libraries, self._modules_seen = libraries.Libraries(), 0
        self._packages: dict[str, dict[str, str]] = {}
        self._load_plugin()
        loading.check_helper_flags(options, self.plugin)
        self.batch_size = self._choose_batch_size()
        self.workload.plan_for(self.batch_size)
        if self.workload.step_hint < _SHORTEST_SAFE_STEP_HINT:
            self.warn(f"below a step hint of {_SHORTEST_SAFE_STEP_HINT}, warm-ups may round to 0.")
        self.tokens_per_batch = self.batch_size * self.workload.task.tokens_per_example
        eval_size = self.plugin.size_for("get_eval_batch_size", task.name)
        if eval_size and not self.workload.has_fixed_eval_batches:
            self.workload.eval_batch_size = eval_size

        changed = self._undo_precision_change()
        checked.precision = checked.precision or precision_check.measure(self.workload)
        precision = checked.precision | checked.audit | {"changed_by_plugin": changed}
        self.provenance = self._describe(precision)
        self.update_provenance()
        for reason in rules.of_model(self.workload, job.point or {}, self.batch_size):
            self.non_standard.append(reason)
            self.warn(f"{reason}. The run is marked non-standard.")
        for reason in rules.ignored(self.workload, job.point or {}):
            if reason not in self.non_standard:
                self.warn(f"{reason}, as in AlgoPerf.")
        if not all(backend.ranks.gather(precision["in_band"])):
            self.non_standard.append("the measured matmul error is outside the mode's band")

    def start_algorithm(self) -> None:
        self.data.use_workers(self.workers)
        self.algorithm = self._new_algorithm(self._takes_device_axis())
        self.workload.follow_cast(self.algorithm.params)
        if not self.job.options.batch_size:
            self.algorithm.point.read.add("batch_size")
        self.algorithm.point.read.update(rules.without_effect(self.workload))
        self.provenance["precision"]["changed_by_plugin"] |= self._undo_precision_change()

    def update_provenance(self) -> list[str]:
        """Adds what only running tells. Returns any reason that it gives to mark the run."""
        self.sources.refresh()
        found = {"submission.helpers": self.sources.digests(other_than=self.plugin.files)}
        found |= self._packages_so_far()
        for path, now in found.items():
            above, _, key = path.rpartition(".")
            block = self.provenance[above] if above else self.provenance
            block[key] = self.earlier.get(path, {}) | now
        self.provenance["devices"]["threads"] = self.backend.threads()
        self.provenance["precision"]["attention_kernel"] = self.workload.attention_kernel
        types = (
            self.backend.weight_types(self.algorithm.held_params)
            if hasattr(self, "algorithm")
            else ()
        )
        if "bfloat16" in types:
            self.provenance["precision"]["own_bf16_weights"] = True
        before = {path: self.earlier[path] for path in found if path in self.earlier}
        return [f"the {what} changed during the trial" for what in resuming.changes(before, found)]

    def _packages_so_far(self) -> dict[str, dict[str, str]]:
        if self._modules_seen != len(sys.modules):
            task, file = self.workload.task, self.job.task.file
            own = [Path(file.path).parent / name for name in task.sources()] if file else []
            self._packages = {
                "submission.packages": self._libraries.imported_by(self.sources.files),
                "workload_packages": self._libraries.imported_by(own)
                | self._libraries.named(task.family.libraries),
            }
            self._modules_seen = len(sys.modules)
        return self._packages

    def _load_plugin(self) -> None:
        self.backend.seed(self.job.trial_seed)
        framework = self.job.options.framework
        self._may_use_pmap = framework == "jax" and pmap_source.is_mentioned(self.sources.files)
        if self._may_use_pmap:
            pmap_source.restore_tree_map()
        plugin = loading.load(self.job.plugin_path, framework)
        self.plugin = loading.in_formats(plugin, self.job.options)

    def _new_algorithm(self, with_device_axis: bool) -> Algorithm:
        workload, seed = self.workload, self.job.trial_seed
        batches = TrainBatches(self.data.train, self.batch_size, seeds.derive(seed, "data"))
        rows, kind = workload.local_rows(self.batch_size), Algorithm
        send: Callable[[Batch], Any] = workload.send
        if with_device_axis:
            from timetrial.runners.plugins.compat import pmap_adapter

            kind, send = pmap_adapter.PmapAlgorithm, pmap_adapter.placer(workload)
        queue = InputQueue(
            lambda number: batches.batch(number, rows, workload.device_count),
            send,
            self.data.train.can_read_ahead,
            self.data.train.reads_in_parallel,
            self.backend.is_busy,
            (lambda placed: placed) if with_device_axis else operator.call,
        )
        note = self.referee.note_initial_weights
        return kind(self.plugin, workload, self.backend, queue, self.job.point, seed, note)

    def _takes_device_axis(self) -> bool:
        """Where the source leaves it open, a step tells: pmap code may be there and never run."""
        if not self._may_use_pmap:
            return False
        is_certain = pmap_source.is_certain(self.sources.files)
        if self.backend.ranks.size > 1 or self.job.options.sharding == "fsdp":
            if is_certain:
                raise UsageError(
                    "a plug-in written for jax.pmap runs on one host, without --sharding=fsdp. "
                    "docs/submissions.md tells how to port it."
                )
            return False
        if is_certain or (failure := self._rehearse(with_device_axis=False)) is None:
            return is_certain
        return "pmap" in failure or self._rehearse(with_device_axis=True) is None

    def _rehearse(self, with_device_axis: bool) -> str | None:
        """Takes a step, and then starts over. Returns the step's error, if it had one."""
        try:
            algorithm = self._new_algorithm(with_device_axis)
            with contextlib.closing(algorithm.queue):
                algorithm.update(0, train_state)
                self.backend.drain()
        except Exception as error:
            return str(error)
        finally:
            self.metrics.take()
            self.workload.model_was_run = False
            self.backend.attach(self.workload)
            self._reload_plugin()
        return None

    @contextlib.contextmanager
    def starting_over(self) -> Iterator[Algorithm]:
        """Once the trial is over: its algorithm as it was at first. The old one's state goes."""
        old = self.algorithm
        old.held_params = old.optimizer_state = old.model_state = None
        self._reload_plugin()
        new = self._new_algorithm(with_device_axis=type(old) is not Algorithm)
        with contextlib.closing(new.queue), patching.attributes(self, algorithm=new):
            try:
                yield new
            finally:
                self.metrics.take()

    def _reload_plugin(self) -> None:
        for module in self.sources.modules().values():
            sys.modules.pop(module.__name__, None)
        self._load_plugin()

    def _build_workload(self, variant: str | None, before: dict[str, Any] | None) -> Adapter:
        options, task = self.job.options, self.job.task
        execution = options.execution
        if before and before["framework"] == "pytorch" and options.torch_compile is None:
            was_compiled = before["execution"].get("compile")
            execution = dataclasses.replace(execution, torch_compile=was_compiled)
        workload = registry.build(task, options.framework, execution, self.data, variant)
        _check_memory(workload)
        return workload

    def _check_device(self) -> None:
        options = self.job.options
        problem = idle_gpu.explain(options.framework) if self.workload.platform == "cpu" else None
        if problem := max(self.backend.ranks.gather(problem or "")):
            idle_gpu.refuse_if_needed(problem, self.job.task, options.allow_cpu)
            self.warn(f"{problem} This run trains on the CPU.")
            self.non_standard.append(idle_gpu.MARK)

    def _choose_batch_size(self) -> int:
        size = self.plugin.batch_size(self.workload, self.job.batch_size, self.warn)
        if size > self.workload.num_train_examples:
            raise UsageError(
                f"the data is too small: {self.workload.num_train_examples:,} training examples "
                f"for a batch size of {size:,}. Prepare more, or lower --batch_size."
            )
        return size

    def _undo_precision_change(self) -> bool:
        changed = precision_check.undo_change(self.workload)
        if changed:
            self.warn(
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
            plugin=self.plugin,
            seed=job.seed_record,
        )
        if job.node_kind and self.workload.platform != "cpu":  # Its CPUs feed the accelerators.
            block["devices"]["kind"] += f" on {job.node_kind}"
        if job.options.parallel_trials > 1:
            block["execution"]["parallel_trials"] = job.options.parallel_trials
        return block | {"rules": self.rules.record(), "hyperparameters": job.point}

    def warn(self, message: str) -> None:
        if self.backend.ranks.is_leader:
            console.warn(message)


def _provenance_to_resume(job: Job) -> dict[str, Any] | None:
    if not job.options.resume_last_run:
        return None
    with ownership.storage_errors(f"can't read {job.folder}"):
        return documents.read_provenance(job.folder)


def _check_memory(workload: Adapter) -> None:
    """A CPU's system would kill the process, with no message."""
    count = workload.parameter_count
    needed, memory = _BYTES_PER_PARAMETER * count, psutil.virtual_memory().total
    if workload.platform == "cpu" and needed > memory + psutil.swap_memory().total:
        raise UsageError(
            f"the model is too large for this machine's memory: its {count:,} weights and their "
            f"gradients take {needed / 2**30:,.1f} GiB, of {memory / 2**30:,.1f}."
        )
