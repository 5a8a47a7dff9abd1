"""Chooses the framework of a command that has no --framework, without importing either."""

import dataclasses
import importlib.util
import os
from collections.abc import Callable, Collection, Iterator, Sequence

from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.runners.base.options import Options
from timetrial.runners.plugins import plugin_source
from timetrial.runners.records.ownership import storage_errors
from timetrial.runners.sweeps import entries, scheduling
from timetrial.workloads import registry
from timetrial.workloads.execution import FRAMEWORKS
from timetrial.workloads.task import Task

_MODULES = {"pytorch": "torch", "jax": "jax"}


def choose(
    options: Options, default: str | None = None, say: Callable[[str], None] = lambda note: None
) -> str:
    """One framework for all of the command's plug-ins and workloads.

    Args:
        options: the command's options, with their lists.
        default: the answer if either framework would do. Without it, that of the run to resume is
            taken, or PyTorch for baselines, and a user's plug-in is refused.
        say: gets a note if PyTorch is taken where JAX would do as well.
    """
    combinations = entries.expand(options)
    plugins = dict.fromkeys(each.submission_path for each in combinations)
    own = [name for name in plugins if not plugin_source.is_baseline(name)]
    written = {found: name for name in own if (found := plugin_source.framework_of(name))}
    if len(written) > 1:
        raise UsageError(
            f"{written['pytorch']} is a plug-in for pytorch, and {written['jax']} for jax. "
            "A command has one --framework, so run them apart."
        )
    if written:
        return next(iter(written))

    tasks = [registry.find_task(each.workload) for each in combinations]
    left = list(FRAMEWORKS)
    for possible in _clues(options, tasks):
        left = [name for name in left if name in possible] or left
    if len(left) == 1 or default:
        return default if default in left else left[0]
    if options.resume_last_run:
        begun = [name for name in left if _has_begun(combinations, tasks, name)]
        if len(begun) == 1:
            return begun[0]
    if own:
        raise UsageError(
            f"can't tell from its imports whether {own[0]} is for PyTorch or JAX. "
            "Pass --framework=pytorch or --framework=jax."
        )
    say("Using PyTorch. Pass --framework=jax for JAX.")
    return "pytorch"


def _clues(options: Options, tasks: Sequence[Task]) -> Iterator[Collection[str]]:
    """The frameworks that each fact leaves possible, the strongest fact first."""
    yield from (task.frameworks() for task in tasks)
    if options.joins_jax_cluster:
        yield ["jax"]
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 or options.slurm_ranks:  # Under torchrun.
        yield ["pytorch"]
    if options.sharding == "fsdp":  # In one process, only JAX has several devices.
        yield ["jax"]
    installed = [name for name in FRAMEWORKS if importlib.util.find_spec(_MODULES[name])]
    yield installed or ["pytorch"]  # A later error then says how to install it.


def _has_begun(combinations: Sequence[Options], tasks: Sequence[Task], framework: str) -> bool:
    """Whether any of the command's experiments has trials in this framework."""
    named = entries.named(
        [dataclasses.replace(each, framework=framework) for each in combinations],
        [task.reference_precision for task in tasks],
    )
    where = named[0].experiment_dir
    with storage_errors(f"can't use {where}", error_type=UsageError):
        return any(
            (Folder.at(where) / f"{study}/{task.name}_{framework}").names()
            for options, task in zip(named, tasks, strict=True)
            for study in scheduling.studies(options, now="").values()
        )
