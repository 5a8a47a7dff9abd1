"""Estimates a run's steps for a topology, finds a smaller one if need be, and makes the record."""

import abc
import dataclasses
import importlib
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from timetrial.benchmarks import result_files
from timetrial.benchmarks.plan.topology import Gpus, Topology
from timetrial.common.errors import UsageError
from timetrial.runners.base import console
from timetrial.runners.base.options import Options
from timetrial.runners.plugins import loading, plugin_source
from timetrial.runners.plugins.compat import pmap_source
from timetrial.runners.plugins.plugin_files import Sources
from timetrial.runners.trials import errors, provenance, rules
from timetrial.runners.trials.checks import precision_check
from timetrial.workloads.adapter import Adapter
from timetrial.workloads.task import Task

#: One device's figures. It has `fits` and `memory_bytes`, and `memory` unless a compiler refused.
Step = dict[str, Any]


class Sizer(abc.ABC):
    """What a framework must estimate. Make and use it with the topology attached."""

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


def size(
    options: Options, task: Task, topology: Topology, point: dict[str, Any] | None
) -> dict[str, Any]:
    with _attached(topology, options.framework), errors.explained():
        module = importlib.import_module(f"{__package__}.sizer_{options.framework}")

        def new_sizer(**changes: Any) -> Sizer:
            return module.Sizer(dataclasses.replace(options, **changes), task, topology, point)

        sizer = new_sizer()
        workload = sizer.workload
        batch_size = sizer.plugin.batch_size(
            workload, options.batch_size or (point or {}).get("batch_size"), console.warn
        )
        workload.plan_for(batch_size)
        rules.of_model(workload, point or {}, batch_size)  # Refuses what a run would.
        eval_size = sizer.plugin.size_for("get_eval_batch_size", task.name)
        eval_rows = workload.eval_rows_per_pass(eval_size or task.eval_batch_size)
        console.say(f"Compiling for {topology}. A full-size model can take minutes.")
        start = time.monotonic()
        train = {"batch_size": batch_size, **sizer.train(batch_size)}
        evaluation = {"batch_size": eval_rows, **sizer.evaluate(eval_rows)}
        resume = _resume(sizer, train)
        seconds = round(time.monotonic() - start, 1)
        # A TPU's compiler takes minutes for each try.
        can_search = topology.platform == "gpu" and not train["fits"]
        smaller = _smaller_step(sizer, train, new_sizer) if can_search else None

    return result_files.make(
        "plan",
        dimensions=_dimensions(options, sizer, topology, batch_size),
        metrics={
            "fits": int(train["fits"] and evaluation["fits"] and resume["fits"]),
            "parameters": workload.parameter_count,
            "memory_limit_bytes": sizer.limit_bytes,
            **_metrics("train", train),
            **_metrics("eval", evaluation),
            "resume_memory_bytes": resume["memory_bytes"],
            "compile_sec": seconds,
        },
        train=train,
        eval=evaluation,
        resume=resume,
        would_fit=smaller,
        left_out=sizer.left_out,
        provenance=_provenance(options, sizer, batch_size) | {"hyperparameters": point},
    )


def _attached(topology: Topology, framework: str) -> AbstractContextManager[object]:
    if framework == "jax":
        return topology.attached()
    from timetrial.benchmarks.plan import meta_gpus

    assert isinstance(topology, Gpus)
    return meta_gpus.attached(topology)


def _resume(sizer: Sizer, train: Step) -> Step:
    """Loading the checkpoint, and then the same step as before."""
    restoring = sizer.restoring_bytes()
    return {
        "fits": train["fits"] and restoring <= sizer.limit_bytes,
        "memory_bytes": train["memory_bytes"] and max(restoring, train["memory_bytes"]),
        "restoring_bytes": restoring,
    }


def _smaller_step(sizer: Sizer, train: Step, new_sizer: Callable[..., Sizer]) -> Step | None:
    """The flag and value with which the step does fit, at a power of two of rows on a device.

    A micro-batch keeps the algorithm as it is, so the batch shrinks only for a plug-in without one,
    or a model whose batch statistics it would change.
    """
    workload, limit, batch_size = sizer.workload, sizer.limit_bytes, train["batch_size"]
    rows = min(
        batch_size // workload.device_count, workload.execution.micro_batch_size or batch_size
    )
    fixed = train.get("memory", {}).get("arguments", 0)
    if fixed >= limit:
        return None
    # All else grows no faster than the rows, so none above this can fit.
    most = rows * (limit - fixed) / ((train["memory_bytes"] or limit) - fixed)
    for candidate in (2**n for n in reversed(range((rows - 1).bit_length()))):
        if candidate > max(most, 1):
            continue
        can_split = workload.task.family.has_rows and not workload.model.has_batch_statistics
        if workload.micro_batch_size_was_read and can_split:
            flag, value = "micro_batch_size", candidate
            step = new_sizer(micro_batch_size=value).train(batch_size)
        else:
            flag, value = "batch_size", candidate * workload.device_count
            step = new_sizer().train(value)
        if step["fits"]:
            return {"flag": flag, "value": value, "memory_bytes": step["memory_bytes"]}
    return None


def _dimensions(
    options: Options, sizer: Sizer, topology: Topology, batch_size: int
) -> dict[str, Any]:
    workload = sizer.workload
    return {
        "workload": workload.task.name,
        "framework": options.framework,
        "submission": plugin_source.short_name(sizer.plugin.files[0]),
        "topology": str(topology),
        "precision": workload.precision.mode,
        "eval_precision": workload.eval_precision.mode,
        "batch_size": batch_size,
        "micro_batch_size": options.micro_batch_size,
        "sharding": options.sharding,
        "remat": options.remat,
        "attention": options.attention,
        **({"compile": workload.compiled} if options.framework == "pytorch" else {}),
    }


def _metrics(name: str, step: Step) -> dict[str, float | None]:
    cost = step.get("fingerprint", {})
    return {
        f"{name}_memory_bytes": step["memory_bytes"],
        f"{name}_temporary_bytes": step.get("memory", {}).get("temporaries"),
        f"{name}_flops": cost.get("flops"),
        f"{name}_bytes_accessed": cost.get("bytes_accessed"),
        f"{name}_estimated_cycles": step.get("estimated_cycles"),
        **({f"{name}_recomputed": step["recomputed"]} if "recomputed" in step else {}),
    }


def _provenance(options: Options, sizer: Sizer, batch_size: int) -> dict[str, Any]:
    workload = sizer.workload
    return provenance.of_run(
        options.framework,
        workload,
        precision={
            "mode": workload.precision.mode,
            "realisation": workload.precision.realisation,
            "eval_realisation": workload.eval_precision.realisation,
            "matmul_error": None,  # Nothing ran.
            "attention_kernel": workload.attention_kernel,
        },
        devices=sizer.devices,
        batch_size=batch_size,
        plugin=sizer.plugin,
    )
