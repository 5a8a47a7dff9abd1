"""A paper's trials. A cell is one optimizer in one setting: its search, and then its seeds.

Each folder is named for a digest of what its trials depend on. So an edit of the file finds the
trials that still apply, and the folders are the only state.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from timetrial.common import processes, strict_json
from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.runners.base import seeds
from timetrial.runners.base.job import Job
from timetrial.runners.base.options import Options
from timetrial.runners.paper import search
from timetrial.runners.paper.paper_file import RUN_KEYS, Optimizer, Paper, Setting
from timetrial.runners.plugins import plugin_source
from timetrial.runners.plugins.plugin_files import Sources
from timetrial.runners.records import documents, ownership
from timetrial.runners.sweeps import shares
from timetrial.runners.sweeps.search_space import Point
from timetrial.runners.trials import cadence, resuming
from timetrial.scoring.trial_facts import spelled
from timetrial.workloads import registry
from timetrial.workloads.execution import Execution
from timetrial.workloads.task import Task

#: As `parallel_trials`: as many as the machine takes, unless any trial is timed.
FILLS_MACHINE = 0
#: Where losses are compared, a trial has about this many evals, at the same steps in every run.
_EVALS = 10
_TO_TARGET = {
    "seconds": "time_to_target_sec",
    "steps": "steps_to_target",
    "tokens": "tokens_to_target",
}


@dataclasses.dataclass(eq=False)
class Cell:
    paper: Paper
    setting: Setting
    optimizer: Optimizer
    #: A trial of this cell, but for its place, seed and point.
    job: Job
    #: The folders of the trials that have failed in this command, and aren't tried again in it.
    failed: set[str]

    def __post_init__(self) -> None:
        self._finished: dict[str, dict[str, Any]] = {}

    def tuning(self) -> search.Search:
        paper, axes = self.paper, self.optimizer.axes
        seed = seeds.derive(paper.rng_seed, "points")
        return search.replay(paper.method, axes, paper.trials if axes else 0, seed, self._cost)

    def tuning_job(self, tuned: Point) -> Job:
        """All points share one seed, so that luck doesn't rank them."""
        point = self.optimizer.fixed | tuned
        return self._job(
            "tuning", self.job.experiment, point, trial=int(strict_json.digest(point), 16)
        )

    def confirming_jobs(self, found: search.Search) -> list[Job]:
        """None until the search has ended with a result."""
        best = found.best if self.optimizer.axes else {}
        if found.pending or best is None:
            return []
        point = self.optimizer.fixed | best
        place = f"{self.job.experiment}/point-{strict_json.digest(point)}"
        studies = range(self.paper.seeds)
        return [self._job("confirming", f"{place}/study_{k}", point, study=k) for k in studies]

    def jobs(self) -> list[Job]:
        """All that the results so far call for, finished or not."""
        found = self.tuning()
        points = [*(point for point, _ in found.tried), *found.pending]
        return [*map(self.tuning_job, points), *self.confirming_jobs(found)]

    def most_left(self) -> int:
        """The most trials that it may still take."""
        found = self.tuning()
        if found.pending:
            return self.paper.trials - len(found.tried) + self.paper.seeds
        return sum(map(self.is_pending, self.confirming_jobs(found)))

    def result(self, job: Job) -> dict[str, Any] | None:
        """None unless the trial needs no more work."""
        if (path := job.folder.path) not in self._finished:
            with ownership.storage_errors(f"can't read {job.folder}", error_type=UsageError):
                result = documents.read_result(job.folder)
            if result and resuming.is_finished(result, None):
                self._finished[path] = result
        return self._finished.get(path)

    def is_pending(self, job: Job) -> bool:
        return job.folder.path not in self.failed and self.result(job) is None

    def _cost(self, tuned: Point) -> search.Cost | None:
        job = self.tuning_job(tuned)
        if self.is_pending(job):
            return None
        result = self.result(job)
        if result is None or result["status"] == "diverged" or not result["final"]:
            return search.NO_RESULT
        if self.paper.metric == "loss":
            return result["final"]["validation/loss"], 0.0
        metric, value = job.task.metric, result[_TO_TARGET[self.paper.metric]]
        best = result["best"][metric.column]
        shortfall = math.inf if best is None else metric.shortfall(best, 0)
        return math.inf if value is None else value, shortfall

    def _job(self, stage: str, place: str, point: Point, **numbers: Any) -> Job:
        seed, name = seeds.derive(self.paper.rng_seed, stage), f"{stage}/{place}"
        options = dataclasses.replace(self.job.options, experiment_name=name)
        # Without any hyperparameter, a plug-in gets None, as under self-tuning.
        changes: dict[str, Any] = {"options": options, "experiment": name, "point": point or None}
        return dataclasses.replace(self.job, rng_seed=seed, **changes, **numbers)


def cells_of(paper: Paper, common: Options, failed: set[str]) -> list[Cell]:
    """`common` has the options that all trials share."""
    return list(_cells(paper, common, failed))


def _cells(paper: Paper, common: Options, failed: set[str]) -> Iterator[Cell]:
    top, framework = Folder.at(common.experiment_dir), common.framework
    plugins = {each.name: plugin_source.locate(each.path, framework) for each in paper.optimizers}
    sources = {name: Sources(path).digest for name, path in plugins.items()}
    with ownership.storage_errors(f"can't use {top}", error_type=UsageError):
        earlier = [name for stage in ("tuning", "confirming") for name in (top / stage).names()]
    tasks = list(_tasks(paper, common))
    if common.parallel_trials == FILLS_MACHINE:
        is_timed = any(_is_timed(paper, task) for task in tasks)
        width = 1 if is_timed or common.executor != "local" else shares.most(framework)
        common = dataclasses.replace(common, parallel_trials=width)
    for setting, task in zip(paper.settings, tasks, strict=True):
        flags = {key: value for key, value in setting.values.items() if key in RUN_KEYS}
        if paper.metric in ("loss", "steps"):  # Or a plug-in's larger batch would be a head start.
            flags.setdefault("batch_size", task.batch_size)
        options = dataclasses.replace(
            common,
            workload=setting.workload,
            reuse_compile_cache=not _is_timed(paper, task),
            **flags,
        )
        # Adding a workload's own value to [vary] must find the trials that ran without it.
        if options.precision == task.reference_precision:
            options = dataclasses.replace(options, precision=None)
        digest = strict_json.digest(_identity(task, options) | {"seed": paper.rng_seed})
        readable = re.sub(r"[^\w.]+", "_", f"{task.name} {spelled(setting.varied)}", flags=re.ASCII)
        new = f"{readable.strip('_')[:100]}-{digest}"
        place = next((name for name in earlier if name.endswith(f"-{digest}")), new)
        for optimizer in paper.optimizers[:1] if setting.is_for_fit else paper.optimizers:
            size = None if optimizer.has_batch_size else options.batch_size
            plugin, source = plugins[optimizer.name], sources[optimizer.name]
            job = Job(
                options=dataclasses.replace(
                    options, submission_path=optimizer.path, batch_size=size
                ),
                task=task,
                plugin_path=plugin,
                plugin_digest=source,
                data_location=task.locate(options.data_dir),
                experiment=f"{place}/{plugin_source.short_name(plugin)}-{source[:10]}",
                rng_seed=0,
                evals_close_in=cadence.closes_in(task, options),
            )
            yield Cell(paper, setting, optimizer, job, failed)


def _is_timed(paper: Paper, task: Task) -> bool:
    """Whether a trial's speed bears on its result, or on its end or its evals."""
    has_length = task.budget_steps or task.budget_tokens
    return paper.metric == "seconds" or not (has_length and task.eval_every_steps)


def _identity(task: Task, options: Options) -> dict[str, Any]:
    """Without the paths, so that the files may move."""
    record = task.record()
    record["file"] = task.file and task.file.sha256
    record["data"] |= {"dir": task.data.dir and Path(task.data.dir).name}
    execution = {name: value for name in RUN_KEYS if (value := getattr(options, name)) is not None}
    execution["is_timed"] = not options.reuse_compile_cache
    return {"workload": record, "execution": execution, "framework": options.framework}


def _tasks(paper: Paper, common: Options) -> Iterator[Task]:
    """Each setting's, with its budget and its evals."""

    @functools.cache
    def counts() -> list[int]:
        tasks = [setting.task for setting in paper.settings]
        return processes.call(_count_parameters, tasks, common.framework, common.data_dir)

    for number, setting in enumerate(paper.settings):
        values, task = setting.values, setting.task
        tokens = values.get("budget_tokens")
        if ratio := values.get("tokens_per_parameter"):
            tokens = math.ceil(ratio * counts()[number])
        task = task.with_budget(values.get("budget_steps"), tokens, values.get("step_hint"))
        if paper.metric == "loss" and not values.keys() & {"eval_every_steps", "eval_period_sec"}:
            unhinted = dataclasses.replace(task, step_hint=None)
            steps = unhinted.steps_hinted(values.get("batch_size", task.batch_size))
            task = dataclasses.replace(task, eval_every_steps=math.ceil(steps / _EVALS))
        yield task


def _count_parameters(tasks: list[Task], framework: str, data_dir: str) -> list[int]:
    built = (
        registry.build(task, framework, Execution(), registry.shaping_data(task, data_dir))
        for task in tasks
    )
    return [workload.parameter_count for workload in built]
